//! What a sandbox sees of the host's files.
//!
//! A caller's own folders appear where the shared ones are without a sandbox. So the paths in a conversation
//! hold whether or not it began inside.

use std::fs;
use std::path::{Path, PathBuf};

use super::folder::CallerFolder;
use super::{HOME, INIT, Problem};
use crate::config::{Agent, Frozen};

const SYSTEM: &str = "usr bin sbin lib lib32 lib64 libx32";
/// What ordinary tools need from `/etc`. Not all of `ssl` and `pki`, which hold private keys.
const ETC: &str = "alternatives ca-certificates crypto-policies debian_version fonts ld.so.cache \
    ld.so.conf ld.so.conf.d localtime mime.types os-release pki/ca-trust pki/tls/cert.pem pki/tls/certs \
    pki/tls/openssl.cnf protocols services ssl/cert.pem ssl/certs ssl/openssl.cnf terminfo timezone";
/// Debian keeps parts of these runtimes in `/etc`, under names with a version.
const ETC_PREFIXES: [&str; 3] = ["java-", "perl", "python3"];

#[derive(Clone, Debug)]
pub struct Mount {
    pub at: PathBuf,
    pub kind: Kind,
}

#[derive(Clone, Debug)]
pub enum Kind {
    ReadOnly(PathBuf),
    Writable(PathBuf),
    Link(PathBuf),
    /// An empty folder, unless something is shown there.
    Folder,
    /// An empty folder in place of the host's.
    Cover,
    /// An empty folder that can be written to, and goes with the sandbox.
    Memory,
}

/// A folder of the host, at its own path.
#[derive(Clone)]
pub enum Shown {
    ReadOnly(PathBuf),
    Writable(PathBuf),
}

#[derive(Clone)]
pub struct HostPaths {
    /// dsh's own executable.
    pub program: PathBuf,
    pub dsh_home: PathBuf,
    pub workspaces: PathBuf,
    /// `agent.workspace`
    pub shared_workspace: Option<PathBuf>,
    common: Vec<Mount>,
    /// As few as a program of the host needs to run, since each takes time to make.
    for_tools: Vec<Mount>,
}

impl HostPaths {
    pub fn new(
        agent: &Agent,
        config: &Frozen,
        program: &Path,
        dsh_home: &Path,
    ) -> Result<Self, Problem> {
        let found = which::which(program).map_err(std::io::Error::other);
        let program = real("dsh.command", &found?)?;
        let program = bundled_runtime(&program).unwrap_or(program);
        // The wheel's executable has its tools beside it.
        let runtime = program.parent().filter(|it| it.ends_with(RUNTIME)).unwrap_or(&program);
        let chosen = (agent.sandbox.read_only.iter().map(|path| ("sandbox.read_only", &**path)))
            .chain(agent.patches.iter().map(|path| ("patches", &**path)))
            .chain([("dsh.command", runtime)]);
        let mut common = system();
        for (key, path) in chosen {
            common.push(Mount { at: path.to_owned(), kind: Kind::ReadOnly(real(key, path)?) });
        }
        let private =
            [&config.data_dir, &config.file, &config.tasks.gcs.key_file, &config.dsh.home];
        let private: Vec<_> = private.iter().filter_map(|path| path.canonicalize().ok()).collect();
        common.extend(covers(&common, &private));
        let is_needed = |it: &&Mount| {
            it.at != runtime && (!it.at.starts_with("/etc") || it.at.ends_with("ld.so.cache"))
        };
        let for_tools = common.iter().filter(is_needed).cloned().collect();
        common.push(Mount { at: INIT.into(), kind: Kind::ReadOnly(std::env::current_exe()?) });
        if agent.mcp_servers.iter().any(|server| server.url.is_empty()) {
            common.push(Mount { at: std::env::current_dir()?, kind: Kind::Folder });
        }

        let shared_workspace =
            Some(agent.workspace.clone()).filter(|it| !it.as_os_str().is_empty());
        if let Some(shared) = &shared_workspace {
            fs::create_dir_all(shared)?;
            let source = real("workspace", shared)?;
            let sources = common.iter().filter_map(Mount::source).chain(&private);
            if let Some(inside) = sources.into_iter().find(|path| path.starts_with(&source)) {
                return Err(Problem::InWorkspace(inside.clone()));
            }
            common.push(Mount { at: shared.clone(), kind: Kind::Writable(source) });
        }
        let (dsh_home, workspaces) = (dsh_home.to_owned(), config.data_dir.join("workspaces"));
        Ok(Self { program, dsh_home, workspaces, shared_workspace, common, for_tools })
    }

    /// Each comes after those that it lies in.
    pub fn mounts(&self, folder: &CallerFolder, more: Vec<Mount>) -> Vec<Mount> {
        let sources = [folder.dsh_home(), folder.home(), folder.workspaces()];
        let own = self.own().into_iter().zip(sources);
        let own = own.map(|(at, source)| Mount { at, kind: Kind::Writable(source) });
        let mut all: Vec<_> = self.common.iter().cloned().chain(own).chain(more).collect();
        all.sort_by_key(|mount| mount.at.components().count());
        all
    }

    pub fn tool_mounts(&self, shown: &[Shown]) -> Vec<Mount> {
        let mount = |shown: &Shown| match shown.clone() {
            Shown::ReadOnly(at) => Mount { kind: Kind::ReadOnly(at.clone()), at },
            Shown::Writable(at) => Mount { kind: Kind::Writable(at.clone()), at },
        };
        let mut all: Vec<_> =
            self.for_tools.iter().cloned().chain(shown.iter().map(mount)).collect();
        all.sort_by_key(|mount| mount.at.components().count());
        all
    }

    /// Where the caller's own folders appear.
    pub fn own(&self) -> [PathBuf; 3] {
        [self.dsh_home.clone(), HOME.into(), self.workspaces.clone()]
    }
}

impl Mount {
    pub fn source(&self) -> Option<&PathBuf> {
        match &self.kind {
            Kind::ReadOnly(source) | Kind::Writable(source) => Some(source),
            Kind::Link(_) | Kind::Folder | Kind::Cover | Kind::Memory => None,
        }
    }
}

fn real(key: &'static str, path: &Path) -> Result<PathBuf, Problem> {
    path.canonicalize().map_err(|source| Problem::Path { key, path: path.to_owned(), source })
}

fn system() -> Vec<Mount> {
    let tops = SYSTEM.split(' ').map(|name| Path::new("/").join(name));
    let (links, folders): (Vec<_>, Vec<_>) = tops.partition(|path| path.is_symlink());
    let is_runtime = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        ETC_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
    };
    let etc = ETC.split(' ').map(|name| Path::new("/etc").join(name));
    let shown = folders.into_iter().chain(etc).chain(entries(Path::new("/etc")).filter(is_runtime));
    let shown = shown.filter_map(|at| Some((Kind::ReadOnly(at.canonicalize().ok()?), at)));
    let links = links.into_iter().filter_map(|at| Some((Kind::Link(at.read_link().ok()?), at)));
    shown.chain(links).map(|(kind, at)| Mount { at, kind }).collect()
}

/// Hides each of the `private` paths wherever a mount would show it.
fn covers(mounts: &[Mount], private: &[PathBuf]) -> Vec<Mount> {
    let cover = |mount: &Mount, path: &PathBuf| {
        let at = mount.at.iter().chain(path.strip_prefix(mount.source()?).ok()?).collect();
        let kind = if path.is_dir() { Kind::Cover } else { Kind::ReadOnly("/dev/null".into()) };
        Some(Mount { at, kind })
    };
    mounts.iter().flat_map(|mount| private.iter().filter_map(|path| cover(mount, path))).collect()
}

const RUNTIME: &str = "deepseek_harness_runtime/runtime";

/// The wheel's `bin/dsh` is a Python script that only starts this file. The sandbox may lack that Python.
fn bundled_runtime(script: &Path) -> Option<PathBuf> {
    let prefix = script.parent().filter(|_| script.ends_with("bin/dsh"))?.parent()?;
    let pythons = ["lib", "lib64"].into_iter().flat_map(|lib| entries(&prefix.join(lib)));
    let packages =
        pythons.flat_map(|it| ["site-packages", "dist-packages"].map(|name| it.join(name)));
    packages.flat_map(|it| entries(&it.join(RUNTIME))).find(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with("deepseek-harness-sdk-runtime-") && !name.ends_with("-rg")
    })
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
