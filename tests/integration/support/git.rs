//! Real git repositories, and a server for them on loopback.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::*;

pub const GIT_TOKEN: &str = "the-token-of-the-repository";

/// Without the developer's settings.
pub fn git_command(folder: &Path) -> Command {
    let mut command = Command::new("git");
    command
        .current_dir(folder)
        .envs([("GIT_CONFIG_GLOBAL", "/dev/null"), ("GIT_CONFIG_NOSYSTEM", "1")]);
    let settings = [
        "user.name=t",
        "user.email=t@localhost",
        "init.defaultBranch=main",
        "gc.auto=0",
        "safe.directory=*",
    ];
    command.args(settings.into_iter().flat_map(|setting| ["-c", setting]));
    command
}

/// The arguments are split at spaces.
#[track_caller]
pub fn git(folder: &Path, arguments: &str) -> String {
    let output = git_command(folder).args(arguments.split(' ')).output().unwrap();
    assert!(
        output.status.success(),
        "git {arguments}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).trim_end().to_owned()
}

pub fn write_file(folder: &Path, name: &str, content: impl AsRef<[u8]>) {
    fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
    fs::write(folder.join(name), content).unwrap();
}

/// Makes the repository if need be, and returns the commit's id.
pub fn commit(folder: &Path, files: &[(&str, &str)]) -> String {
    fs::create_dir_all(folder).unwrap();
    git(folder, "init --quiet");
    files.iter().for_each(|(name, content)| write_file(folder, name, content));
    git(folder, "add --all");
    git(folder, "commit --quiet --allow-empty -m change");
    git(folder, "rev-parse HEAD")
}

/// Of all that is in the working tree and not ignored. It stages that.
pub fn tree_hash(folder: &Path) -> String {
    git(folder, "add --all");
    git(folder, "write-tree")
}

/// Writes `cert.pem` and `key.pem` for localhost.
pub fn make_certificate(folder: &Path) {
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem -out cert.pem \
        -subj /CN=localhost -addext subjectAltName=DNS:localhost,IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    let made = Command::new("openssl").args(request.split(' ')).current_dir(folder).output();
    assert!(made.as_ref().unwrap().status.success(), "{made:?}");
}

pub struct GitServer {
    _process: Running,
    folder: tempfile::TempDir,
    port: String,
}

impl GitServer {
    pub fn start() -> Self {
        let folder = scratch();
        make_certificate(folder.path());
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/git/server.py");
        let mut process = Running(
            tethered("python3").args([script, GIT_TOKEN]).current_dir(&folder).spawn().unwrap(),
        );
        let port = process.line_after("port ").unwrap();
        Self { _process: process, folder, port }
    }

    /// The one repository's folder.
    pub fn repo(&self) -> PathBuf {
        self.folder.path().join("app")
    }

    /// `tests/git/server.py` has the kinds.
    pub fn url(&self, kind: &str) -> String {
        format!("https://localhost:{}/{kind}/app", self.port)
    }

    pub fn certificate(&self) -> PathBuf {
        self.folder.path().join("cert.pem")
    }

    pub fn bytes_sent(&self) -> usize {
        let sizes = fs::read_to_string(self.folder.path().join("sent")).unwrap_or_default();
        sizes.lines().map(|size| size.parse::<usize>().unwrap()).sum()
    }

    /// Gives the relay its private URL as `app`, and others under the names of their faults.
    pub fn serve(&self, setup: Setup) -> Setup {
        let repos = [
            ("app", "private", "APP_TOKEN"),
            ("wrong-token", "private", "WRONG_TOKEN"),
            ("unset-token", "private", "UNSET_TOKEN"),
            ("no-token", "private", ""),
            ("moved", "moved", "APP_TOKEN"),
            ("indiscreet", "indiscreet", "APP_TOKEN"),
            ("stalled", "stalled", ""),
        ];
        let repos = repos.map(|(name, kind, variable)| {
            format!("{{name = '{name}', url = '{}', token_env = '{variable}'}}", self.url(kind))
        });
        let setup = setup.set("repos", &format!("[{}]", repos.join(","))).env("no_proxy", "*");
        let setup = setup.env("APP_TOKEN", GIT_TOKEN).env("WRONG_TOKEN", "wrong");
        setup.env("SSL_CERT_FILE", self.certificate().to_str().unwrap())
    }
}

pub fn with_repo(prompt: &str, repo: impl Into<Value>) -> Value {
    with_options(message(prompt), json!({"repo": repo.into()}))
}

#[track_caller]
pub fn diff_of(task: &Value) -> &Value {
    let found = items(&task["artifacts"]).iter().find(|artifact| artifact["artifactId"] == "diff");
    found.unwrap_or_else(|| panic!("there is no diff: {task}"))
}

impl A2a {
    pub async fn patch_of(&self, task: &Value) -> Vec<u8> {
        self.content(&diff_of(task)["parts"][0]).await
    }

    /// The path of the task's context, with `below`.
    pub fn of_context(&self, task: &Value, below: &str) -> String {
        format!("{}/contexts/{}{below}", self.path, text(&task["contextId"]))
    }
}
