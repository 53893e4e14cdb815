//! Confines each caller's worker with bubblewrap, and serves the proxies that are its only ways out.
//!
//! Everything in a sandbox is untrusted, dsh included, except for its first process: see [`init`].

mod bubblewrap;
pub mod control;
pub mod folder;
pub mod init;
pub mod loopback;
mod meter;
mod mounts;
pub mod proxy;
pub mod user;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use crate::config::{self, Agent, Frozen};
use crate::dsh::SUPPORTED_VERSION;
use crate::ids::AgentId;
pub use meter::Meter;
use mounts::HostPaths;
pub use mounts::Shown;
use proxy::Routes;

/// On the sandbox's own loopback. They are below the ports that the kernel hands out, and no tool's default.
pub const DSH_PORT: u16 = 29301;
const SERVICES_PORT: u16 = 29302;
const EGRESS_PORT: u16 = 29303;

/// Of one frame or one answer of a sandboxed dsh.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// Of the JSON keys and values in one. dsh logs two for each delta.
pub const MAX_MESSAGE_VALUES: usize = 4_000_000;
/// Of one item of `$events`, or of the session list. Those are kept, and go to browsers whole.
pub const MAX_NOTICE_BYTES: usize = 4 << 20;

/// Paths inside the sandbox.
const HOME: &str = "/sandbox/home";
const INIT: &str = "/sandbox/init";
const MODULES: &str = "/sandbox/modules";
const WORKER_FILES: &str = "/sandbox/worker";

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const USER: &str = "agent";

#[derive(Debug, thiserror::Error)]
#[error(
    "agent {agent}: cannot set up the sandbox: {problem}. With sandbox.enabled = false the agent runs \
     without one, and each token is then shell access as the relay's user"
)]
pub struct SandboxError {
    pub agent: AgentId,
    pub problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("it needs Linux; run the relay in a Linux machine, which may be a virtual one")]
    NotLinux,
    #[error("{program} is not on PATH; install the package {package}")]
    Missing { program: &'static str, package: &'static str },
    #[error(
        "bubblewrap failed ({0}). It needs user namespaces: see \"Where it runs\" in docs/sandbox.md \
         for the settings of the kernel, AppArmor and containers"
    )]
    Bubblewrap(String),
    #[error("{key}: {}: {source}", path.display())]
    Path { key: &'static str, path: PathBuf, source: io::Error },
    #[error("{} is inside the agent's workspace, where every caller could change it; move it out", .0.display())]
    InWorkspace(PathBuf),
    #[error("user {uid}, as whom it runs, cannot {what} {}", path.display())]
    Denied { uid: u32, what: &'static str, path: PathBuf },
    #[error("{0}")]
    Route(#[from] proxy::RouteError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// What all the sandboxes of one agent have in common.
#[derive(Clone)]
pub struct Sandbox {
    pub settings: config::Sandbox,
    pub routes: Routes,
    /// It holds each caller's folder.
    pub root: PathBuf,
    /// dsh's native modules, once they have been unpacked for all.
    pub modules: PathBuf,
    /// For the one that unpacks them, into [`unpacked_modules`].
    pub keeps_modules: bool,
    paths: HostPaths,
    programs: bubblewrap::Programs,
}

impl Sandbox {
    /// `home` is that of the agent's dsh without a sandbox. `variable` reads the relay's environment.
    pub fn new(
        agent: &Agent,
        config: &Frozen,
        (program, home): (&Path, &Path),
        variable: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self, SandboxError> {
        let build = || {
            if !cfg!(target_os = "linux") {
                return Err(Problem::NotLinux);
            }
            Ok(Self {
                programs: bubblewrap::Programs::find()?,
                settings: agent.sandbox.clone(),
                routes: Routes::new(agent, &config.providers, variable)?,
                root: folder::root(&config.data_dir, &agent.id),
                modules: config.data_dir.join(format!("runtime/modules-{SUPPORTED_VERSION}")),
                keeps_modules: false,
                paths: HostPaths::new(agent, config, program, home)?,
            })
        };
        build().map_err(|problem| SandboxError { agent: agent.id.clone(), problem })
    }

    /// Whether a context can work there.
    pub fn has_workspace(&self, path: &Path) -> bool {
        path.parent() == Some(&self.paths.workspaces)
            || self.paths.shared_workspace.as_deref() == Some(path)
    }

    /// All that dsh gets. `sandbox.env` comes last, so it may change any of it.
    pub fn environment(&self) -> BTreeMap<String, String> {
        let (proxy, direct) =
            (format!("http://127.0.0.1:{EGRESS_PORT}"), "localhost,127.0.0.1,::1");
        let home = self.paths.dsh_home.to_string_lossy();
        let own = [
            ("PATH", PATH),
            ("HOME", HOME),
            ("USER", USER),
            ("LOGNAME", USER),
            // Git makes no commit without one.
            ("EMAIL", "agent@localhost"),
            ("LANG", "C.UTF-8"),
            ("DSH_HOME", &home),
            ("DSH_TELEMETRY_DISABLED", "1"),
            ("PKG_NATIVE_CACHE_PATH", MODULES),
            ("HTTP_PROXY", &proxy),
            ("http_proxy", &proxy),
            ("HTTPS_PROXY", &proxy),
            ("https_proxy", &proxy),
            ("NO_PROXY", direct),
            ("no_proxy", direct),
        ];
        let own = own.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned()));
        let chosen = self.settings.env.iter();
        own.chain(self.routes.environment())
            .chain(chosen.map(|(name, value)| (name.clone(), value.expose().to_owned())))
            .collect()
    }
}

/// Where dsh finds the relay.
fn services_url(path: &str) -> String {
    format!("http://127.0.0.1:{SERVICES_PORT}{path}")
}

/// Where a sandboxed dsh sends its captured model requests.
pub fn capture_url() -> String {
    services_url(proxy::CAPTURE_PATH)
}

/// Where a worker's patches and plugins are written, and where its dsh sees them.
pub fn worker_files(worker_folder: &Path) -> (PathBuf, &'static Path) {
    (worker_folder.join("files"), Path::new(WORKER_FILES))
}

pub fn unpacked_modules(worker_folder: &Path) -> PathBuf {
    worker_folder.join("modules")
}
