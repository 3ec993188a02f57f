//! What `fabric-bench compare` recommends.

use std::path::{Path, PathBuf};

use fabric_transport::Error;
use serde::{Deserialize, Serialize};

use crate::{Backend, Options};

/// The winner of a comparison, as its `results.json` has it.
///
/// ```
/// use fabric_backends::{Error, Options, Tuning};
///
/// fn tuned() -> Result<Options, Error> {
///     let mut options = Options::default();
///     options.tuning = Some(Tuning::read("results/results.json".as_ref())?);
///     Ok(options)
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tuning {
    backend: String,
    provider: String,
    receive: String,
    /// Results from one node never choose for several.
    one_node: bool,
}

impl Tuning {
    /// The version of `results.json` that this build writes, and the newest that it reads.
    #[doc(hidden)]
    pub const VERSION: u32 = 1;

    #[doc(hidden)]
    pub fn new([backend, provider, receive]: [String; 3], one_node: bool) -> Self {
        Self { backend, provider, receive, one_node }
    }

    #[doc(hidden)]
    pub fn file_of(path: &Path) -> PathBuf {
        if path.is_dir() { path.join("results.json") } else { path.into() }
    }

    /// Reads the recommendation of a `results.json`, or of the folder that has one. If that recommends nothing, the tuning leaves every choice open.
    pub fn read(path: &Path) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Results {
            version: u32,
            recommendation: Option<Tuning>,
        }
        let path = &Self::file_of(path);
        let error =
            |cause: &dyn std::fmt::Display| Error::Config(format!("{}: {cause}", path.display()));
        let text = std::fs::read_to_string(path).map_err(|cause| error(&cause))?;
        let results: Results =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|cause| {
                error(&format!("these are no results of `fabric-bench compare`: {cause}"))
            })?;
        if results.version > Self::VERSION {
            return Err(error(&format!("version {} needs a newer build", results.version)));
        }
        let nothing = ["auto", "default", ""].map(Into::into);
        Ok(results.recommendation.unwrap_or(Self::new(nothing, false)))
    }

    /// Fills in what `options` leave open, if the recommendation is for such a job. Returns the reason.
    pub(crate) fn apply(&self, options: &mut Options, spans_nodes: bool) -> Result<String, Error> {
        let backend: Backend = self.backend.parse()?;
        if backend == Backend::Auto {
            return Ok("the comparison recommends nothing, so the tuning is not used".into());
        } else if self.one_node && spans_nodes {
            return Ok("the tuning was measured on one node, so it is not used for several".into());
        } else if ![Backend::Auto, backend].contains(&options.backend) {
            return Ok(format!("the tuning is for {backend}, so it is not used"));
        }
        let unknown =
            |_| Error::Config(format!("the tuning names an unknown strategy, `{}`", self.receive));
        options.backend = backend;
        options.config.receive =
            options.config.receive.or(Some(self.receive.parse().map_err(unknown)?));
        options.config.provider = options
            .config
            .provider
            .take()
            .or(Some(self.provider.clone()).filter(|name| name != "default"));
        Ok(format!("picked the {backend} back end: it won the tuning"))
    }
}

impl std::fmt::Display for Tuning {
    /// The flags that it stands for.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.receive.is_empty() {
            return write!(f, "--backend {}", self.backend);
        }
        let provider = if self.provider == "default" {
            String::new()
        } else {
            format!(" --provider {}", self.provider)
        };
        write!(f, "--backend {}{provider} --receive {}", self.backend, self.receive)
    }
}
