//! Runs the commands of `docs/team.md` in one shell, with a scratch folder for the server's own.
//!
//! This test takes systemd's place: it starts the relay as the shipped unit says, and waits for its notification.

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;

use crate::support::*;

const GUIDE: &str = include_str!("../../docs/team.md");
const UNIT: &str = include_str!("../../deploy/dsh-relay.service");
/// All runs as one user, and the upgrade is to the same binary.
const STAND_INS: &str = r#"set -eu -o pipefail
control() { printf '\ncontrol: %s\n' "$*"; read -r; }
systemctl() { control "$@"; }
chown() { :; }
runuser() { shift 3; "$@"; }
pip() { :; }
"#;

struct Server {
    relay: Option<Running>,
    nginx: Option<Running>,
    replacements: Vec<(&'static str, String)>,
    relay_port: u16,
    folder: tempfile::TempDir,
}

impl Server {
    fn new(issuer: &str) -> Self {
        let (folder, port, relay_port) = (scratch(), free_port(), free_port());
        let root = folder.path().display();
        let edit = tool("write", json!({"file_path": "fixed.txt", "content": "fixed"}));
        let replacements = vec![
            ("/etc/", format!("{root}/etc/")),
            ("/var/", format!("{root}/var/")),
            ("/usr/local/bin/dsh-relay", format!("{root}/bin/dsh-relay")),
            ("/opt/dsh-relay/bin/pip", "pip".into()),
            ("https://login.example.com", issuer.into()),
            ("https://example.com", format!("https://localhost:{port}")),
            ("listen 443", format!("listen 127.0.0.1:{port}")),
            ("41241", relay_port.to_string()),
            ("\"engineering\"", "\"staff\"".into()),
            ("ANNS-TOKEN", "$(head -n 1 ~/ann)".into()),
            ("\"Make the failing test pass\"", format!("'{edit}'")),
        ];
        for name in ["bin", "home", "etc/nginx/conf.d", "etc/ssl/example", "var/lib"] {
            fs::create_dir_all(folder.path().join(name)).unwrap();
        }
        // As the wheel leaves them. The sandbox's user must be able to run the relay.
        fs::hard_link(RELAY, folder.path().join("bin/dsh-relay")).unwrap();
        symlink(dsh_program(), folder.path().join("bin/dsh")).unwrap();
        make_certificate(&folder.path().join("etc/ssl/example"));
        commit(&folder.path().join("home/project"), &[("test.txt", "fails")]);
        Self { relay: None, nginx: None, replacements, relay_port, folder }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn localize(&self, text: &str) -> String {
        self.replacements.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to))
    }

    fn prepare<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let certificate = self.path("etc/ssl/example/cert.pem");
        scripted(isolate(command))
            .env("HOME", self.path("home"))
            .envs([("SSL_CERT_FILE", &certificate), ("CURL_CA_BUNDLE", &certificate)])
            .env("no_proxy", "*")
            .env("DSH_RELAY__SERVER__PORT", self.relay_port.to_string())
            .env("DSH_RELAY__DSH__INSTALL", "false")
    }

    fn start_relay(&mut self) {
        let unit = self.localize(UNIT);
        let values = |key| unit.lines().filter_map(move |line| line.strip_prefix(key));
        let variables = fs::read_to_string(values("EnvironmentFile=").next().unwrap()).unwrap();
        let variables = values("Environment=").chain(variables.lines());
        // A path in the scratch folder can be too long for a socket.
        let short = tempfile::tempdir().unwrap();
        let socket = UnixDatagram::bind(short.path().join("notify")).unwrap();
        let mut words = values("ExecStart=").next().unwrap().split(' ');
        let mut command = tethered(words.next().unwrap());
        self.prepare(&mut command).args(words).envs(variables.filter_map(|it| it.split_once('=')));
        command.env("NOTIFY_SOCKET", short.path().join("notify")).current_dir("/");
        self.relay = Some(Running(command.spawn().unwrap()));
        let mut notice = [0; 64];
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let length = socket.recv(&mut notice).unwrap();
        assert_eq!(&notice[..length], b"READY=1\n");
    }

    fn stop_relay(&mut self) {
        let mut relay = self.relay.take().unwrap();
        relay.signal(Signal::TERM);
        assert!(relay.wait().success());
    }

    fn start_nginx(&mut self) {
        let kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let folders = kinds.map(|kind| format!("{kind}_temp_path {kind};")).concat();
        let settings = format!(
            "daemon off; master_process off; pid nginx.pid; events {{}} \
             http {{ access_log off; {folders} include conf.d/*.conf; }}"
        );
        let prefix = self.path("etc/nginx");
        fs::write(prefix.join("nginx.conf"), settings).unwrap();
        let mut nginx = tethered("/usr/sbin/nginx");
        nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(prefix);
        self.nginx = Some(Running(nginx.spawn().unwrap()));
    }

    /// As Ann, through nginx.
    fn run(&self, arguments: &[&str]) -> (i32, String) {
        let token = fs::read_to_string(self.path("home/ann")).unwrap();
        self.run_with(token.lines().next().unwrap(), arguments)
    }

    fn run_with(&self, token: &str, arguments: &[&str]) -> (i32, String) {
        let mut command = Command::new(RELAY);
        self.prepare(&mut command).args(arguments).current_dir(self.path("home"));
        command.env("DSH_RELAY_URL", self.url("")).env("DSH_RELAY_TOKEN", token);
        let (code, output, _) = crate::cli::run(&mut command, "");
        (code, output)
    }

    fn url(&self, path: &str) -> String {
        self.localize(&format!("https://example.com/agent{path}"))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.relay = None;
        for data in ["var/lib/dsh-relay", "var/lib/dsh-relay.old"] {
            end_workers(&self.path(data));
        }
    }
}

/// The guide's commands after the installation. After each step the shell says `done N`.
fn script(server: &Server) -> String {
    let step = |(index, text): (usize, &str)| {
        let blocks = text.split("```sh\n").skip(1).map(|it| it.split_once("```").unwrap().0);
        format!("{}control done {index}\n", String::from_iter(blocks))
    };
    let steps = GUIDE.split("\n## ").enumerate().skip(2).map(step);
    STAND_INS.to_owned() + &server.localize(&String::from_iter(steps))
}

async fn check_links(server: &Server) {
    let certificate = fs::read(server.path("etc/ssl/example/cert.pem")).unwrap();
    let certificates = [reqwest::Certificate::from_pem(&certificate).unwrap()];
    let client = reqwest::Client::builder().no_proxy().tls_certs_only(certificates);
    let client = client.build().unwrap();
    let card = client.get(server.url("/agents/default")).send().await.unwrap();
    let card: Value = card.json().await.unwrap();
    assert_eq!(card["supportedInterfaces"][0]["url"], server.url("/agents/default"));
}

fn check_console(server: &Server) {
    let token = fs::read_to_string(server.path("home/ann")).unwrap();
    let mut node = Command::new("node");
    node.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/browser/prefix.test.mjs"));
    node.env("RELAY_URL", server.url("")).env("TOKEN", token.lines().next().unwrap());
    assert!(node.status().unwrap().success());
}

#[tokio::test]
#[ignore = "needs nginx, bubblewrap, Chromium and more; scripts/test-all runs it"]
async fn the_guide_leads_from_init_to_a_patch_a_backup_and_an_upgrade() {
    let provider = OidcProvider::start();
    let (mut server, mut running) = (Server::new(&provider.url), String::new());
    let mut shell = Command::new("bash");
    let path = format!("{}:{}", server.path("bin").display(), std::env::var("PATH").unwrap());
    server.prepare(&mut shell).env("PATH", path).args(["-c", &script(&server)]);
    run_controlled(shell, async |command| match command {
        "enable --now dsh-relay" | "start dsh-relay" => server.start_relay(),
        "stop dsh-relay" => server.stop_relay(),
        "restart dsh-relay" => {
            server.stop_relay();
            server.start_relay();
        }
        "reload dsh-relay" => server.relay.as_ref().unwrap().signal(Signal::HUP),
        "reload nginx" => server.start_nginx(),
        "done 2" => assert!(server.path("var/lib/dsh-relay/relay.db").exists()),
        "done 3" => check_links(&server).await,
        "done 4" => {
            let token = provider.token("ann", &server.url("")).await;
            eventually("it is taken", async || server.run_with(&token, &["usage"]).0 == 0).await;
            assert_eq!(server.run_with("another", &["usage"]).0, 1);
            check_console(&server);
        }
        "done 5" => {
            assert_eq!(fs::read(server.path("home/project/fixed.txt")).unwrap(), b"fixed");
            assert_contains(server.run(&["usage"]).1, "tokens_per_day");
            assert_eq!(server.run(&["send", "--context", "kept", "@count"]).0, 0);
        }
        "done 6" => {
            assert_contains(server.run(&["tasks"]).1, "fixed.txt");
            assert_contains(server.run(&["send", "--context", "kept", "@count"]).1, "2");
            running = server.run(&["send", "--detach", "@stream 100 40"]).1.trim().to_owned();
            let has_begun = async || server.run(&["tasks", "get", &running]).1.contains("w1");
            eventually("it runs", has_begun).await;
        }
        "done 7" => {
            assert_eq!(server.run(&["tasks", "watch", &running]).0, 0);
            assert_eq!(server.run(&["tasks", "get", &running]).1.trim(), numbered(100).trim());
        }
        other => panic!("{other}"),
    })
    .await;
    assert!(!running.is_empty(), "the guide has fewer steps");
}
