//! What a program asks for, and what the environment adds.

use fabric_transport::{Config, Error, Strategy};
use strum::VariantNames;

use crate::{Backend, Tuning, limits};

/// How to start a job. Start from the default and change fields.
///
/// What a program leaves open is taken from `FABRIC_BACKEND`, `FABRIC_PROVIDER`, `FABRIC_RECEIVE` and
/// `FABRIC_RANKS`, and then from the tuning. The variables of limits, such as `FABRIC_PEER_TIMEOUT`, overrule the program.
///
/// ```
/// use fabric_backends::{Backend, Error, Options, Transport, run};
///
/// let mut options = Options::default();
/// options.backend = Backend::Local;
/// options.ranks = Some(2);
/// options.config.ports = 3; // A thread for each.
/// assert_eq!(run(&options, |port| Ok::<_, Error>(port.info().index()))?, [0, 1, 2, 3, 4, 5]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// What carries the messages.
    pub backend: Backend,
    /// How many ranks to start on this machine; by default one. Under a launcher it must be the
    /// launcher's number, if it is given.
    pub ranks: Option<u32>,
    /// The ports' choices and limits.
    pub config: Config,
    /// Fills in the back end, provider and strategy of a job of several ranks, where they are left open.
    pub tuning: Option<Tuning>,
}

/// The variables that users set, after their `FABRIC_`, and one that launchers set, which is near one of them.
const VARIABLES: [&str; 10] = [
    "BACKEND",
    "PROVIDER",
    "RECEIVE",
    "RANKS",
    "SEED",
    "JOIN_TIMEOUT",
    "OFI_LIBRARY",
    "UCX_LIBRARY",
    "PMIX_LIBRARY",
    "RANK",
];

/// The variable that `name` was meant to be, if it is near one. Other software has the prefix too.
fn misspelt(name: &str) -> Option<&'static str> {
    let upper = name.to_uppercase();
    let rest = upper.strip_prefix("FABRIC_")?;
    let distance = |known: &&str| strsim::damerau_levenshtein(rest, known);
    let nearest = VARIABLES
        .into_iter()
        .chain(limits::VARIABLES)
        .min_by_key(distance)
        .filter(|known| distance(known) <= known.len() / 3);
    nearest
        .or((rest == "STRATEGY").then_some("RECEIVE"))
        .or(rest.starts_with("UCX_").then_some("UCX_LIBRARY"))
        .or((rest.starts_with("OFI_") || rest.starts_with("LIBFABRIC_")).then_some("OFI_LIBRARY"))
        .or((rest == "TIMEOUT").then_some("PEER_TIMEOUT"))
        .filter(|known| name.strip_prefix("FABRIC_") != Some(known))
}

/// The value of `FABRIC_<name>`, unless it is unset or blank. One that `parse` refuses must be `wanted`.
pub(crate) fn variable<T>(
    name: &str,
    wanted: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>, Error> {
    let text = std::env::var_os(format!("FABRIC_{name}"))
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned();
    let refusal = || {
        Error::Config(format!("FABRIC_{name} is `{}`, but must be {wanted}", text.escape_debug()))
    };
    let word = Some(text.trim().to_lowercase().replace('_', "-")).filter(|word| !word.is_empty());
    word.map(|word| parse(&word).ok_or_else(refusal)).transpose()
}

impl Options {
    /// These options, with what they leave open filled in from the environment.
    pub(crate) fn with_environment(&self, is_launched: bool) -> Result<Self, Error> {
        for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
            if let Some(meant) = misspelt(&name) {
                return Err(Error::Config(format!(
                    "{name} is set, but there is no such variable: did you mean FABRIC_{meant}?"
                )));
            }
        }
        let mut this = self.clone();
        let backends = format!("one of {}", Backend::names());
        let strategies = format!("one of {}", Strategy::VARIANTS.join(", "));
        let backend = variable("BACKEND", &backends, |word| word.parse().ok())?;
        this.backend = backend.filter(|_| self.backend == Backend::Auto).unwrap_or(self.backend);
        this.config.receive =
            self.config.receive.or(variable("RECEIVE", &strategies, |word| word.parse().ok())?);
        // A library's own names may have underscores, so this one is not respelled.
        let provider = std::env::var("FABRIC_PROVIDER").map(|name| name.trim().to_lowercase());
        this.config.provider =
            this.config.provider.or(provider.ok().filter(|name| !name.is_empty()));
        this.ranks = self
            .ranks
            .or(variable("RANKS", "a number", |word| word.parse().ok())?.filter(|_| !is_launched));
        limits::read_into(&mut this.config)?;
        this.config.check().map(|()| this)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_near_miss_is_taken_for_a_mistake_and_a_strangers_variable_is_not() {
        for (name, meant) in [
            ("FABRIC_BACKEND", None),
            ("FABRIC_CFG_PATH", None),
            ("FABRIC_JOIN_TIMEOUT", None),
            ("FABRIC_JOIN_TIMOUT", Some("JOIN_TIMEOUT")),
            ("FABRIC_TIMEOUT", Some("PEER_TIMEOUT")),
            ("FABRIC_LIB_DIR", None),
            ("FABRIC_UCX_DIR", Some("UCX_LIBRARY")),
            ("FABRIC_LIBFABRIC_LIBRARY", Some("OFI_LIBRARY")),
            ("FABRIC_UCX_LIBARY", Some("UCX_LIBRARY")),
            ("FABRIC_RANKS_ON_NODE", None),
            ("FABRIC_BAKEND", Some("BACKEND")),
            ("FABRIC_RECIEVE", Some("RECEIVE")),
            ("FABRIC_STRATEGY", Some("RECEIVE")),
            ("fabric_provider", Some("PROVIDER")),
        ] {
            assert_eq!(misspelt(name), meant, "{name}");
        }
    }
}
