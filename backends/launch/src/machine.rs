//! What this node has for RDMA, how much of it a rank may use, and what a rank must not leave on it.

use std::collections::BTreeMap;
use std::fs;
use std::ops::RangeInclusive;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;

use rustix::fs::{Access, access};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// An RDMA adapter with a link that is up, and that this process may open.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Adapter {
    /// Such as `mlx5_0`.
    pub name: String,
    /// Such as `mlx5_core`, `efa` or `hfi1`.
    pub driver: String,
    /// `InfiniBand` or `Ethernet`.
    pub link: String,
    /// Whether it speaks iWARP, and so neither InfiniBand nor RoCE.
    pub is_iwarp: bool,
}

/// The node's verbs adapters by name, of the best kind of link that it has.
pub fn adapters() -> Vec<Adapter> {
    adapters_under(Path::new("/"))
}

/// Whether the node has a Slingshot adapter, which is none of verbs'.
pub fn has_slingshot() -> bool {
    !names_in(Path::new("/sys/class/cxi")).is_empty()
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|e| e.file_name().into_string().ok()).collect();
    names.sort();
    names
}

fn line_in(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

fn adapters_under(root: &Path) -> Vec<Adapter> {
    let mut adapters = Vec::new();
    let handles = root.join("sys/class/infiniband_verbs");
    for handle in names_in(&handles) {
        // A container sees every adapter in sysfs, but has a device file only for its own.
        let may_open = Access::READ_OK | Access::WRITE_OK;
        if access(root.join("dev/infiniband").join(&handle), may_open).is_err() {
            continue;
        }
        let name = line_in(&handles.join(handle).join("ibdev"));
        let device = root.join("sys/class/infiniband").join(&name);
        let mut ports =
            names_in(&device.join("ports")).into_iter().map(|port| device.join("ports").join(port));
        let Some(port) = ports.find(|port| line_in(&port.join("state")).contains("ACTIVE")) else {
            continue;
        };
        // An `smi` device only manages the subnet.
        if name.starts_with("smi") {
            continue;
        }
        let driver = fs::read_link(device.join("device/driver")).unwrap_or_default();
        adapters.push(Adapter {
            name,
            driver: driver.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            link: line_in(&port.join("link_layer")),
            is_iwarp: line_in(&device.join("node_type")).contains("RNIC"),
        });
    }
    if adapters.iter().any(|adapter| adapter.link == "InfiniBand") {
        adapters.retain(|adapter| adapter.link == "InfiniBand");
    }
    adapters.sort_by(|a, b| a.name.cmp(&b.name));
    adapters
}

/// Whether the PCI device at this address shares a NUMA node with a core that this process may run on.
pub fn is_near(pci_address: &str) -> bool {
    is_near_under(Path::new("/"), pci_address)
}

fn is_near_under(root: &Path, pci_address: &str) -> bool {
    let near = line_in(&root.join("sys/bus/pci/devices").join(pci_address).join("local_cpulist"));
    let status = line_in(&root.join("proc/self/status"));
    let own = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    let overlap = |a: &RangeInclusive<u32>, b: &RangeInclusive<u32>| {
        a.start() <= b.end() && b.start() <= a.end()
    };
    core_ranges(own.unwrap_or_default())
        .any(|own| core_ranges(&near).any(|near| overlap(&own, &near)))
}

/// Reads a list of cores such as `0-3,8`.
fn core_ranges(list: &str) -> impl Iterator<Item = RangeInclusive<u32>> {
    list.trim().split(',').filter_map(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse().ok()?..=last.parse().ok()?)
    })
}

/// The most cores that one of these processes may run on. `None` stands for this one.
pub fn cores_of<const N: usize>(_processes: [Option<rustix::process::Pid>; N]) -> u32 {
    #[cfg(target_os = "linux")]
    let of_each = _processes
        .map(|pid| rustix::thread::sched_getaffinity(pid).map_or(0, |cores| cores.count()));
    #[cfg(not(target_os = "linux"))]
    let of_each = [0];
    let own = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
    of_each.into_iter().fold(own, u32::max)
}

/// Raises the soft limits on locked memory and on open files to the hard ones. A library reads them as it starts.
///
/// RDMA locks every pool, and TCP takes a socket or two for each peer.
pub fn raise_limits() {
    // Programs that this one starts may close every possible file, and a container's hard limit can be a billion.
    const MOST_FILES: u64 = 1 << 20;
    let locked = getrlimit(Resource::Memlock);
    _ = setrlimit(Resource::Memlock, Rlimit { current: locked.maximum, ..locked });
    let files = getrlimit(Resource::Nofile);
    let raised = files.maximum.unwrap_or(MOST_FILES).min(MOST_FILES);
    if files.current.is_some_and(|current| current < raised) {
        _ = setrlimit(Resource::Nofile, Rlimit { current: Some(raised), ..files });
    }
}

/// What to tell a user whose process has run out of open files.
pub fn open_files_advice() -> String {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    format!(
        "`ulimit -n` is {limit}, and a rank needs files for each peer that it meets: raise the hard limit"
    )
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

/// The bytes that are free in a folder, if this process may write there and the system tells.
fn free_bytes(folder: &Path) -> Option<u64> {
    access(folder, Access::WRITE_OK).ok()?;
    rustix::fs::statvfs(folder).ok().map(|volume| volume.f_bavail * volume.f_frsize)
}

/// The same for `/dev/shm`.
pub fn free_shared_memory() -> Option<u64> {
    free_bytes(Path::new("/dev/shm"))
}

/// Points a library's `variable` to a folder with room for its segments, if `/dev/shm` has none and the variable is not
/// set. The ranks of a node need not pick the same folder.
pub fn make_room_for_segments(variable: &'static str, needed_bytes: u64) -> Result<(), String> {
    let is_short = free_shared_memory().is_some_and(|free| free < needed_bytes);
    if !is_short || std::env::var_os(variable).is_some() {
        return Ok(());
    }
    // `TMPDIR` comes last, since it may be on a network.
    let folders = ["/tmp".into(), "/var/tmp".into(), std::env::temp_dir()];
    let roomy = folders.iter().find(|folder| free_bytes(folder) >= Some(needed_bytes));
    let folder = roomy.ok_or_else(|| shared_memory_shortage(needed_bytes))?;
    crate::set_default(variable, &folder.to_string_lossy());
    Ok(())
}

/// The same for so many workers of UCX on this node, be they a port's or an MPI's.
pub fn make_room_for_ucx(workers: u32) {
    // A worker's buffers take 4.1 MiB, and its queue a little more.
    const WORKER_BYTES: u64 = 5 << 20;
    // UCX takes its room at the start, and names `/dev/shm` itself if it needs more than there is.
    _ = make_room_for_segments("UCX_POSIX_DIR", u64::from(workers) * WORKER_BYTES);
}

/// The refusal of a job whose segments take so many bytes on a node.
pub fn shared_memory_shortage(needed_bytes: u64) -> String {
    format!(
        "/dev/shm is too small: the ranks of a node need {} MiB free there. Enlarge it (Docker's `--shm-size`), \
         or run fewer ranks a node",
        needed_bytes.div_ceil(1 << 20)
    )
}

/// [`remove_at_exit`] for a pattern within `/dev/shm`.
pub fn remove_shared_memory_at_exit(pattern: &str) {
    remove_at_exit(&Path::new("/dev/shm").join(pattern));
}

/// A process that is killed cannot remove its segments of shared memory. This starts a shell that does, as
/// soon as the pipe from this process closes. `pattern` is a glob that matches this process's alone.
pub fn remove_at_exit(pattern: &Path) {
    static JANITORS: Mutex<BTreeMap<PathBuf, std::io::Result<Child>>> = Mutex::new(BTreeMap::new());
    crate::lock(&JANITORS).entry(pattern.into()).or_insert_with(|| {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", "trap '' HUP INT TERM USR1 ALRM; read -r _; IFS=; exec rm -f $0"]);
        shell.arg(pattern);
        shell
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(root: &Path, file: &str, text: &str) {
        fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
        fs::write(root.join(file), format!("{text}\n")).unwrap();
    }

    /// Adds an adapter to a made-up machine.
    fn install(root: &Path, number: usize, [name, state, link, kind]: [&str; 4]) {
        write(root, &format!("sys/class/infiniband_verbs/uverbs{number}/ibdev"), name);
        write(root, &format!("dev/infiniband/uverbs{number}"), "");
        write(root, &format!("sys/class/infiniband/{name}/node_type"), kind);
        write(root, &format!("sys/class/infiniband/{name}/ports/1/state"), state);
        write(root, &format!("sys/class/infiniband/{name}/ports/1/link_layer"), link);
    }

    #[test]
    fn adapters_that_are_down_closed_to_us_or_on_the_lesser_network_are_left_out() {
        let root = tempfile::tempdir().unwrap();
        install(root.path(), 0, ["irdma0", "4: ACTIVE", "Ethernet", "4: RNIC"]);
        assert!(adapters_under(root.path())[0].is_iwarp);

        install(root.path(), 1, ["mlx5_1", "4: ACTIVE", "InfiniBand", "1: CA"]);
        install(root.path(), 2, ["mlx5_2", "1: DOWN", "InfiniBand", "1: CA"]);
        install(root.path(), 3, ["mlx5_3", "4: ACTIVE", "InfiniBand", "1: CA"]);
        install(root.path(), 4, ["smi0", "4: ACTIVE", "InfiniBand", "1: CA"]);
        install(root.path(), 5, ["mlx5_5", "4: ACTIVE", "InfiniBand", "1: CA"]);
        fs::remove_file(root.path().join("dev/infiniband/uverbs5")).unwrap();
        let names: Vec<_> = adapters_under(root.path()).into_iter().map(|a| a.name).collect();
        assert_eq!(names, ["mlx5_1", "mlx5_3"]);
    }

    #[test]
    fn an_adapter_is_near_the_cores_of_its_numa_node() {
        let root = tempfile::tempdir().unwrap();
        write(root.path(), "proc/self/status", "Name:\tx\nCpus_allowed_list:\t20-23,52");
        write(root.path(), "sys/bus/pci/devices/0000:21:00.0/local_cpulist", "0-15,32-47");
        write(root.path(), "sys/bus/pci/devices/0000:a1:00.0/local_cpulist", "16-31,48-63");
        assert!(!is_near_under(root.path(), "0000:21:00.0"));
        assert!(is_near_under(root.path(), "0000:a1:00.0"));
    }
}
