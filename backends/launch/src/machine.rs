//! What this node has for RDMA, and what a rank must not leave on it.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, PoisonError};

use rustix::process::{Resource, getrlimit};

/// An RDMA adapter with a link that is up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Adapter {
    /// Such as `mlx5_0`.
    pub name: String,
    /// The number of its first active port.
    pub port: String,
    /// Such as `mlx5_core`, `efa` or `hfi1`.
    pub driver: String,
    /// `InfiniBand` or `Ethernet`.
    pub link: String,
}

/// The node's verbs adapters by name, of the best kind of link that it has.
pub fn adapters() -> Vec<Adapter> {
    adapters_in(Path::new("/sys/class/infiniband"))
}

fn adapters_in(class: &Path) -> Vec<Adapter> {
    let names = |folder: &Path| {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|e| e.file_name().into_string().ok()).collect();
        names.sort();
        names
    };
    let adapter = |name: String| {
        let ports = class.join(&name).join("ports");
        let read =
            |port: &str, file| fs::read_to_string(ports.join(port).join(file)).unwrap_or_default();
        let port = names(&ports).into_iter().find(|port| read(port, "state").contains("ACTIVE"))?;
        let driver = fs::read_link(class.join(&name).join("device/driver")).unwrap_or_default();
        let driver = driver.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Some(Adapter { link: read(&port, "link_layer").trim().into(), name, port, driver })
    };
    let mut adapters: Vec<_> = names(class).into_iter().filter_map(adapter).collect();
    if adapters.iter().any(|adapter| adapter.link == "InfiniBand") {
        adapters.retain(|adapter| adapter.link == "InfiniBand");
    }
    adapters
}

/// What to tell a user whose locked memory is limited, as RDMA needs it not to be.
pub fn locked_memory_advice() -> Option<String> {
    let limit_kib = getrlimit(Resource::Memlock).current? >> 10;
    Some(format!(
        "`ulimit -l` is {limit_kib} KiB, and RDMA locks every pool: set it to `unlimited`"
    ))
}

/// The message for a registration that has failed, for which a low limit is the usual cause.
pub fn registration_failure(bytes: usize, cause: &str) -> String {
    let advice = locked_memory_advice().map(|advice| format!(". {advice}")).unwrap_or_default();
    format!("cannot register {bytes} bytes: {cause}{advice}")
}

/// A process that is killed cannot remove its segments in `/dev/shm`. This starts a shell that does, as
/// soon as the pipe from this process closes. `pattern` is a glob that matches this process's alone.
pub fn remove_shared_memory_at_exit(pattern: &str) {
    static JANITORS: Mutex<BTreeMap<String, std::io::Result<Child>>> = Mutex::new(BTreeMap::new());
    JANITORS.lock().unwrap_or_else(PoisonError::into_inner).entry(pattern.into()).or_insert_with(
        || {
            let mut shell = Command::new("/bin/sh");
            shell.args([
                "-c",
                r#"trap '' HUP INT TERM USR1; read -r _; IFS=; exec rm -f /dev/shm/$0"#,
                pattern,
            ]);
            shell
                .process_group(0)
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
        },
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adapters_that_are_down_or_on_the_lesser_network_are_left_out() {
        let class = tempfile::tempdir().unwrap();
        for (name, state, link) in [
            ("mlx5_0", "4: ACTIVE", "Ethernet"),
            ("mlx5_1", "4: ACTIVE", "InfiniBand"),
            ("mlx5_2", "1: DOWN", "InfiniBand"),
            ("mlx5_3", "4: ACTIVE", "InfiniBand"),
        ] {
            let port = class.path().join(name).join("ports/1");
            fs::create_dir_all(&port).unwrap();
            fs::write(port.join("state"), state).unwrap();
            fs::write(port.join("link_layer"), format!("{link}\n")).unwrap();
        }
        let names: Vec<_> = adapters_in(class.path()).into_iter().map(|a| a.name).collect();
        assert_eq!(names, ["mlx5_1", "mlx5_3"]);
    }
}
