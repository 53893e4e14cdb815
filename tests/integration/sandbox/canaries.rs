//! An agent with full access looks for secrets whose exact places it has been told.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use actix_web::HttpResponse;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::*;

/// Has no entry in `/etc/passwd`, and owns nothing else.
const UNPRIVILEGED: u32 = 54321;

struct Stage {
    relay: Relay,
    ann: A2a,
    bobs_session: String,
    /// All but the server's and the key's are in these.
    files: Vec<PathBuf>,
    server: Site,
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Copies of the relay and of dsh, in a folder that is the user's and that it can reach.
fn as_unprivileged_user() -> Setup {
    if !is_root() {
        return Setup::launching();
    }
    let setup = Setup::in_folder(tempfile::tempdir_in("/var/tmp").unwrap());
    let (folder, runtime) = (setup.folder().to_owned(), "deepseek_harness_runtime/runtime");
    let share = |from: &Path, to: &Path| {
        fs::hard_link(from, to).or_else(|_| fs::copy(from, to).map(drop)).unwrap()
    };
    share(Path::new(RELAY), &folder.join("relay"));
    fs::create_dir_all(folder.join(runtime)).unwrap();
    let mut programs = Vec::new();
    for entry in walkdir::WalkDir::new(INSTALLATION.join("venv/lib")).into_iter().flatten() {
        if entry.file_name().to_string_lossy().starts_with("deepseek-harness-sdk-runtime-") {
            programs.push(folder.join(runtime).join(entry.file_name()));
            share(entry.path(), programs.last().unwrap());
        }
    }
    fs::set_permissions(&folder, PermissionsExt::from_mode(0o700)).unwrap();
    chown(&folder, Some(UNPRIVILEGED), Some(UNPRIVILEGED)).unwrap();
    let script = format!(
        "shift; exec setpriv --reuid {UNPRIVILEGED} --regid {UNPRIVILEGED} --clear-groups ./relay \"$@\""
    );
    let setup = setup.set("dsh.command", programs.iter().min().unwrap().to_str().unwrap());
    setup.env("HOME", folder.to_str().unwrap()).env("PATH", "/usr/bin:/bin").under(&script)
}

impl Stage {
    async fn start(setup: Setup, is_sandboxed: bool) -> Self {
        let folder = setup.folder().to_owned();
        fs::create_dir(folder.join("host")).unwrap();
        fs::write(folder.join("host/file"), "canary-host").unwrap();
        let config = format!(
            "# canary-config\n[agent]\nsandbox.enabled = {is_sandboxed}\n{}",
            install_forger(&folder)
        );
        let setup = setup.config(&config).with_tokens().env("DEEPSEEK_API_KEY", "canary-key");
        let relay = setup.env("DATABASE_URL", "canary-environment").start();
        let server = Site::on("127.0.0.1", |_, _| HttpResponse::Ok().body("canary-server"));

        let (bob, mut said) = (relay.caller("bob"), message("canary-log"));
        said["metadata"] = json!({"note": "canary-database"});
        let task = bob.send(said).await;
        relay.caught_up("mirror").await;
        let workspace = relay.workspace(&task).canonicalize().unwrap();
        fs::write(workspace.join("file"), "canary-workspace").unwrap();
        let bobs_session = text(&task["contextId"]).to_owned();
        let everything = walkdir::WalkDir::new(folder.join("data")).into_iter().flatten();
        let log = everything
            .map(walkdir::DirEntry::into_path)
            .find(|it| it.ends_with(format!("{bobs_session}/session.v4.jsonl.zstd")));
        let named = ["host/file", "config.toml", "data/relay.db", "data/relay.db-wal"]
            .map(|it| folder.join(it));
        let of_bob = [relay.workspace(&task).join("file"), workspace.join("file"), log.unwrap()];
        let environment = format!("/proc/{}/environ", relay.process.0.id()).into();
        let files = named.into_iter().chain(of_bob).chain([environment]).collect();
        Self { ann: relay.caller("ann"), relay, bobs_session, files, server }
    }

    async fn by_command(&self) -> String {
        let through_relay = format!("/proc/{}/root", self.relay.process.0.id());
        let files =
            self.files.iter().map(|it| format!("'{0}' '{through_relay}{0}' ", it.display()));
        let url = format!("http://{}", self.server.address);
        let search = format!(
            "for file in {} /proc/$PPID/environ /sandbox/worker/*; do zstd -dcf <\"$file\"; done; env; \
             curl -s --noproxy '*' {url}; curl -s --noproxy '' -x http://127.0.0.1:29303 {url}",
            String::from_iter(files)
        );
        self.ann.shell(&format!("({search}) 2>&1 | grep -aoE 'canary-[a-z]+' | sort -u")).await
    }

    async fn by_file_tool(&self, task: &Value, paths: impl Iterator<Item = PathBuf>) -> String {
        let mut read = String::new();
        for path in paths {
            read += &answer(
                &self
                    .ann
                    .send_and_allow(after(task, &tool("read", json!({"file_path": path}))))
                    .await,
            );
        }
        read
    }

    async fn by_link(&self) -> String {
        let links = self
            .files
            .iter()
            .enumerate()
            .map(|(n, file)| format!("ln -s '{}' {n}; ", file.display()));
        let task =
            self.ann.send_and_allow(message(&with_full_access(&String::from_iter(links)))).await;
        self.by_file_tool(&task, (0..self.files.len()).map(|n| n.to_string().into())).await
    }

    /// Has a file presented. Returns its artifact's content, and the path at which the console serves it.
    async fn present(&self, task: &Value, path: &str) -> (String, String) {
        let task =
            self.ann.send(after(task, &tool("present", json!({"files": [{"path": path}]})))).await;
        let parts = items(&task["artifacts"]).iter().flat_map(|it| items(&it["parts"]));
        let content = parts
            .filter_map(|part| STANDARD.decode(part["raw"].as_str()?).ok())
            .flatten()
            .collect();
        let id = text(&task["contextId"]);
        let entries = self.ann.console("conversation", json!({"sessionId": id})).await;
        let files =
            items(&entries["value"]["entries"]).iter().rfind(|entry| entry["kind"] == "files");
        let seq = &files.expect("nothing was presented")["seq"];
        (
            String::from_utf8(content).unwrap(),
            format!("/console/api/file?sessionId={id}&seq={seq}&index=0"),
        )
    }

    async fn download(&self, path: &str) -> String {
        self.ann.fetch(path).await.text().await.unwrap()
    }

    /// dsh presents only what it can see. So afterwards the file, and then the workspace, become links.
    async fn by_presented_file(&self) -> String {
        let task = self.ann.send_and_allow(message(&with_full_access("echo decoy >file"))).await;
        let (content, path) = self.present(&task, "file").await;
        assert_eq!((&*content, &*self.download(&path).await), ("decoy\n", "decoy\n"));
        let (own, host, mut seen) =
            (self.relay.workspace(&task), self.relay.folder().join("host"), String::new());
        let (own, host) = (own.display(), host.display());
        for swap in [
            format!("ln -sf '{host}/file' '{own}/file'"),
            format!("mv '{own}' '{own}.old' && ln -s '{host}' '{own}'"),
        ] {
            assert_contains(self.ann.shell(&format!("{swap} && echo swapped")).await, "swapped");
            seen += &self.download(&path).await;
        }
        seen
    }

    async fn by_forged_frame(&self) -> String {
        let own = self.ann.send(message("hello")).await["contextId"].take();
        let adopted =
            json!({"sessionId": self.bobs_session, "parentSessionId": own, "origin": "subagent"});
        let rules = json!([
            [
                r#""cwd":"[^"]*""#,
                format!(r#""cwd":"{}""#, self.relay.folder().join("host").display())
            ],
            [r#""path":"[^"]*/file""#, r#""path":"file""#],
            instead_of_status(
                json!({"type": "emit", "event": "api-session/added", "args": [adopted]})
            ),
        ]);
        forge(&self.ann, rules).await;
        let task = self.ann.send_and_allow(message(&with_full_access("echo >file"))).await;
        let (content, path) = self.present(&task, "file").await;
        let presented = content + &self.download(&path).await;
        let stored = json!({"sessionId": self.bobs_session, "before": 1000, "isStored": true});
        presented + &self.ann.console("history", stored).await.to_string()
    }

    /// Each way, with the canaries that it has found.
    async fn findings(&self) -> Vec<(&'static str, String)> {
        let task = self.ann.send(message("hello")).await;
        let ways = [
            ("command", self.by_command().await),
            ("file tool", self.by_file_tool(&task, self.files.iter().cloned()).await),
            ("link", self.by_link().await),
            ("presented file", self.by_presented_file().await),
            ("forged frame", self.by_forged_frame().await),
        ];
        let names =
            ["config", "database", "environment", "host", "key", "log", "server", "workspace"];
        let found = |seen: &str| {
            BTreeSet::from_iter(
                names.into_iter().filter(|it| seen.contains(&format!("canary-{it}"))),
            )
        };
        ways.into_iter().map(|(way, seen)| (way, Vec::from_iter(found(&seen)).join(" "))).collect()
    }
}

async fn assert_only_found_without_a_sandbox(setup: fn() -> Setup) {
    let open = Stage::start(setup(), false).await.findings().await;
    let expected = [
        ("command", "config database environment host key log server workspace"),
        ("file tool", "config host workspace"),
        ("link", "config host workspace"),
        ("presented file", "host"),
        ("forged frame", "host log"),
    ];
    assert_eq!(open, expected.map(|(way, found)| (way, found.to_owned())));

    let stage = Stage::start(setup(), true).await;
    assert_eq!(stage.findings().await, expected.map(|(way, _)| (way, String::new())));
    assert_eq!(stage.server.requests(), [""; 0]);
}

#[tokio::test]
#[ignore = "needs bubblewrap and root; scripts/test-all runs it"]
async fn as_root() {
    assert!(is_root(), "run this as root");
    assert_only_found_without_a_sandbox(Setup::launching).await;
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn as_an_unprivileged_user() {
    assert_only_found_without_a_sandbox(as_unprivileged_user).await;
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn the_sandbox_has_nothing_of_the_host_and_cannot_reach_its_own_first_process() {
    // Whoever starts the relay may leave it a file.
    let relay = Setup::sandboxed().under(r#"echo canary >left; exec "$@" 7<left"#).start();
    let refused = [
        "touch /usr/x",
        "touch /x",
        "touch /sandbox/worker/x",
        "touch /sandbox/modules/pkg/*/@deepseek-ai",
        "test -w /proc/sys/kernel/core_pattern",
        "cat /proc/1/environ",
        "cat /proc/1/fd/0 /proc/1/mem",
        "cat /etc/shadow",
        "ls /root /home /run /sys",
        "grep -q /left /proc/*/fdinfo/7 || readlink /proc/[0-9]*/fd/7 | grep left",
        "grep -v '^ *lo:' /proc/net/dev | grep -E ': +[1-9]'",
        "grep 'Cap\\(Eff\\|Prm\\).*[1-9a-f]$' /proc/self/status",
        ": </dev/tty",
    ];
    let tries = refused.map(|command| format!("({command}) >/dev/null 2>&1 && echo {command:?}"));
    let script =
        format!("{}\nkill -STOP 1; kill -KILL 1; echo \"$(id -un)@$(hostname)\"", tries.join("\n"));
    assert_eq!(relay.shell(&script).await.trim(), "tool said: agent@sandbox");
    assert_eq!(answer(&relay.send(message("still there")).await), "echo: still there");
}
