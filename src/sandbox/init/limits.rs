//! Measures a sandbox from inside, where `/proc` has only its own processes. Cgroups would need root.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::disk;
use crate::sandbox::MODULES;

pub(super) const INTERVAL: Duration = Duration::from_millis(250);
const THREADS_PER_PROCESS: u64 = 8;
/// Room for dsh's own, however low `processes` is.
const LEAST_THREADS: u64 = 256;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Limits {
    pub memory_bytes: u64,
    pub processes: u64,
    pub disk_bytes: u64,
}

/// The one that a sandbox has gone past.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Limit {
    #[error("the sandbox was stopped, since it used more memory than sandbox.memory_bytes")]
    Memory,
    #[error("the sandbox was stopped, since it had more processes than sandbox.processes")]
    Processes,
    #[error("the sandbox was stopped, since its files are larger than sandbox.disk_bytes")]
    Disk,
}

impl Limit {
    pub fn key(self) -> &'static str {
        match self {
            Self::Memory => "memory_bytes",
            Self::Processes => "processes",
            Self::Disk => "disk_bytes",
        }
    }

    pub fn of_key(key: &str) -> Option<Self> {
        [Self::Memory, Self::Processes, Self::Disk].into_iter().find(|limit| limit.key() == key)
    }
}

impl Limits {
    pub(super) fn threads(self) -> u64 {
        self.processes.saturating_mul(THREADS_PER_PROCESS).max(LEAST_THREADS)
    }
}

/// Fails if it cannot measure, since the limits would then not hold.
pub async fn until_exceeded(limits: Limits, folders: Vec<PathBuf>) -> io::Result<Limit> {
    let (full, mut is_full) = oneshot::channel();
    std::thread::spawn(move || full.send(disk::until_exceeded(&folders, limits.disk_bytes)));
    loop {
        tokio::select! {
            full = &mut is_full => return full.map_err(io::Error::other)?.map(|()| Limit::Disk),
            () = tokio::time::sleep(INTERVAL) => {}
        }
        if let Some(limit) = exceeded(limits)? {
            return Ok(limit);
        }
    }
}

fn exceeded(limits: Limits) -> io::Result<Option<Limit>> {
    let processes = processes()?;
    if processes.len() as u64 > limits.processes {
        return Ok(Some(Limit::Processes));
    }
    let (mut threads, mut resident) = (0, Vec::new());
    for process in &processes {
        let status = match fs::read(process.join("status")) {
            Err(error) if is_out_of_resources(&error) => return Err(error),
            read => read.unwrap_or_default(),
        };
        threads += sum(&status, &["Threads"]);
        resident.push(sum(&status, &["RssAnon", "RssShmem", "VmSwap"]) << 10);
    }
    if threads > limits.threads() {
        return Ok(Some(Limit::Processes));
    }
    let room = limits.memory_bytes.saturating_sub(in_memory_files(&processes));
    // Forked processes share pages. Their exact shares are slow to read, so only now are they asked for.
    let share = |(process, resident): (&PathBuf, &u64)| {
        let rollup = fs::read(process.join("smaps_rollup")).ok().filter(|it| !it.is_empty());
        rollup.map_or(*resident, |it| sum(&it, &["Pss_Anon", "Pss_Shmem", "SwapPss"]) << 10)
    };
    let is_over = resident.iter().sum::<u64>() > room
        && processes.iter().zip(&resident).map(share).sum::<u64>() > room;
    Ok(is_over.then_some(Limit::Memory))
}

/// Their folders in `/proc`.
pub(super) fn processes() -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir("/proc")? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit) {
            found.push(entry.path());
        }
    }
    Ok(found)
}

/// Any other error says that the process has ended.
fn is_out_of_resources(error: &io::Error) -> bool {
    use rustix::io::Errno;
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
}

/// Of the numbers on those lines of a file in `/proc`.
fn sum(file: &[u8], keys: &[&str]) -> u64 {
    let number = |line: &str| {
        let (_, value) = line.split_once(':').filter(|(key, _)| keys.contains(key))?;
        value.split_whitespace().next()?.parse::<u64>().ok()
    };
    String::from_utf8_lossy(file).lines().filter_map(number).sum()
}

/// What is in the folders that are in memory. dsh gives each command a new `/tmp` and `/dev/shm`, so each process is asked.
fn in_memory_files(processes: &[PathBuf]) -> u64 {
    let mut by_device = HashMap::new();
    let of_processes =
        processes.iter().flat_map(|it| [it.join("root/tmp"), it.join("root/dev/shm")]);
    for folder in of_processes.chain([Path::new(MODULES).join("pkg")]) {
        if let Ok(metadata) = fs::metadata(&folder) {
            by_device.entry(metadata.dev()).or_insert_with(|| tmpfs_bytes(&folder));
        }
    }
    by_device.into_values().flatten().sum()
}

fn tmpfs_bytes(folder: &Path) -> Option<u64> {
    const TMPFS_MAGIC: u64 = 0x0102_1994;
    let is_tmpfs = rustix::fs::statfs(folder).ok()?.f_type as u64 == TMPFS_MAGIC;
    disk::file_system_bytes(folder).ok().filter(|_| is_tmpfs)
}
