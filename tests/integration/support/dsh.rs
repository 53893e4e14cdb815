//! The real dsh, for a relay to attach to.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use super::*;

const WHEEL: &str = "deepseek-harness-runtime-bin==0.2.1rc2";

/// Holds `wheels/` and a virtual environment with dsh. Fetching the wheel, once, is the only use of
/// the network.
pub static INSTALLATION: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(WHEEL.replace("==", "-"));
    fs::create_dir_all(&folder).unwrap();
    let lock = File::create(folder.join("lock")).unwrap();
    lock.lock().unwrap();
    let run = |program: &Path, arguments: &[&str]| {
        let status = Command::new(program).args(arguments).current_dir(&folder).status();
        assert!(status.is_ok_and(|status| status.success()), "cannot install dsh with {program:?}");
    };
    // A virtual environment knows its own path, and `target` may have been moved.
    if fs::read_to_string(folder.join("complete")).ok().as_deref() != folder.to_str() {
        let pip = folder.join("venv/bin/pip");
        run(Path::new("python3"), &["-m", "venv", "--clear", "venv"]);
        run(&pip, &["download", "-q", "--only-binary=:all:", "-d", "wheels", WHEEL]);
        run(&pip, &["install", "-q", "--no-index", "--find-links", "wheels", WHEEL]);
        fs::write(folder.join("complete"), folder.to_str().unwrap()).unwrap();
    }
    folder
});

static MODEL: LazyLock<(Running, String)> = LazyLock::new(|| {
    let mut model = Running(tethered(RELAY).arg("scripted-model").spawn().unwrap());
    let url = model.line_after("").unwrap();
    (model, url)
});

pub fn scripted_model_url() -> &'static str {
    &MODEL.1
}

/// A scripted model that no other test calls.
pub struct Model {
    _process: Running,
    pub url: String,
}

impl Model {
    pub fn start() -> Self {
        let mut process = Running(tethered(RELAY).arg("scripted-model").spawn().unwrap());
        Self { url: process.line_after("").unwrap(), _process: process }
    }

    pub fn serve(&self, setup: Setup) -> Setup {
        setup.env("DEEPSEEK_BASE_URL", &self.url)
    }

    pub async fn served(&self) -> Value {
        A2a::new(&self.url).fetch("/served").await.json().await.unwrap()
    }
}

pub fn dsh_program() -> PathBuf {
    INSTALLATION.join("venv/bin/dsh")
}

/// Keeps a dsh, or a relay that launches one, away from DeepSeek's servers.
pub fn scripted(command: &mut Command) -> &mut Command {
    command
        .env("DEEPSEEK_BASE_URL", &MODEL.1)
        .env("DEEPSEEK_API_KEY", "scripted-key")
        .env("DSH_TELEMETRY_DISABLED", "1")
}

pub struct Dsh {
    /// `None` for a relay's.
    process: Option<Running>,
    home: PathBuf,
    _scratch: Option<tempfile::TempDir>,
    pub port: u16,
    pub token: String,
}

impl Dsh {
    /// One dsh for all the tests that do it no harm, since each takes seconds to start.
    pub fn shared() -> &'static Self {
        if runs_sandboxed() {
            return Box::leak(Box::new(Self::in_newest_sandbox()));
        }
        static SHARED: LazyLock<(Dsh, File)> = LazyLock::new(|| {
            // A static is never dropped, so its home is one that the next run clears and reuses.
            let slots = (0..)
                .map(|n| Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("shared-dsh-{n}")));
            let mut locked =
                slots.map(|home| (File::create(home.with_extension("lock")).unwrap(), home));
            let (lock, home) = locked.find(|(lock, _)| lock.try_lock().is_ok()).unwrap();
            let _ = fs::remove_dir_all(&home);
            let (process, port, token) = launch(&home, 0, &[]);
            (Dsh { process: Some(process), home, _scratch: None, port, token }, lock)
        });
        &SHARED.0
    }

    fn in_newest_sandbox() -> Self {
        let (folder, record) =
            DATA_DIR.with_borrow(|it| workers_of(it)).pop().expect("no sandbox runs");
        let token = text(&record["url"]).split_once("token=").unwrap().1.to_owned();
        Self {
            process: None,
            home: PathBuf::new(),
            _scratch: None,
            port: port_into(&folder),
            token,
        }
    }

    fn process(&mut self) -> &mut Running {
        self.process.as_mut().unwrap()
    }

    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// `arguments` are for dsh's launcher, such as `--patch`.
    pub fn start_with(arguments: &[&str]) -> Self {
        let scratch = scratch();
        let home = scratch.path().to_owned();
        let (process, port, token) = launch(&home, 0, arguments);
        Self { process: Some(process), home, _scratch: Some(scratch), port, token }
    }

    pub fn kill(&mut self) {
        self.process().kill();
    }

    /// On the same port and home, with a new token.
    pub fn start_again(&mut self) {
        let (process, _, token) = launch(&self.home, self.port, &[]);
        (self.process, self.token) = (Some(process), token);
    }

    pub fn url(&self) -> String {
        self.url_through(self.port)
    }

    pub fn url_through(&self, port: u16) -> String {
        format!("http://127.0.0.1:{port}/?token={}", self.token)
    }

    async fn cookie(&self) -> String {
        let response = http().get(self.url()).send().await.unwrap();
        response.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap().to_owned()
    }

    pub async fn call(&self, method: &str, args: Value) -> Value {
        let body = json!({"type": "client-request", "rpcId": "1", "method": method, "payload": {"args": args}});
        let request = http().post(format!("http://127.0.0.1:{}/api/{method}", self.port));
        let response =
            request.header("cookie", self.cookie().await).json(&body).send().await.unwrap();
        // The session list quotes other tests' answers, and one of those has a lone surrogate.
        let body = response.text().await.unwrap().replace("\\ud83d ", " ");
        let result = serde_json::from_str::<Value>(&body).unwrap()["result"].take();
        assert_eq!(result["ok"], true, "{method}: {result}");
        result["value"].clone()
    }

    /// Makes a session and has a turn in it, as a person in dsh's own UI would.
    pub async fn converse(&self, session_id: &str, text: &str) {
        let cwd = self.home.join("work").join(session_id);
        // Creating a session that has been used would make another, blank one.
        if !cwd.exists() {
            self.call("session/create", json!({"request": {"sessionId": session_id, "cwd": cwd}}))
                .await;
        }
        let turns = self.events(session_id, "turn/end").await.len();
        self.prompt(session_id, text).await;
        eventually("the turn ends", async || {
            self.events(session_id, "turn/end").await.len() > turns
        })
        .await;
    }

    /// Lets dsh write out its logs first.
    pub fn stop(&mut self) {
        self.process().signal(rustix::process::Signal::TERM);
        self.process().wait();
    }

    /// Prompts as a person in dsh's own UI would.
    pub async fn prompt(&self, session_id: &str, text: &str) {
        let content = json!([{"type": "text", "text": text}]);
        let request = json!({"requestId": unique(), "sessionId": session_id, "mode": "queue", "content": content});
        self.call("session/prompt", json!({"request": request})).await;
    }

    /// The `data` of each event of one type in a session's log.
    pub async fn events(&self, session_id: &str, kind: &str) -> Vec<Value> {
        let events = self.log(session_id).await.into_iter();
        events.filter(|event| event["type"] == kind).map(|event| event["data"].clone()).collect()
    }

    pub async fn log(&self, session_id: &str) -> Vec<Value> {
        let end =
            self.call("session/projections", json!({"request": {"sessionId": session_id}})).await;
        let address = json!({"kind": "session", "sessionId": session_id});
        let request =
            json!({"address": address, "throughSeq": end["asOfSeq"], "maxMessages": 10_000});
        let page = self.call("session/page", json!({"request": request})).await;
        items(&page["records"]).iter().map(|record| record["event"].clone()).collect()
    }

    /// Whether the session, or any child of it, is in a turn.
    pub async fn is_busy(&self, session_id: &str) -> bool {
        let list = self.call("session/list", json!({"_request": {}})).await;
        let in_family = |item: &&Value| {
            item["sessionId"] == session_id || item["parentSessionId"] == session_id
        };
        items(&list["items"]).iter().filter(in_family).any(|item| item["running"] == true)
    }

    pub async fn socket(&self) -> Mux {
        let url = format!("ws://127.0.0.1:{}/api/remote.mux", self.port);
        Mux::connect(&url, &[("cookie", &self.cookie().await)]).await.unwrap()
    }

    #[allow(dead_code, reason = "the benchmarks use it")]
    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().0.id()
    }

    /// Waits for a request of the session, and settles it as dsh's own UI would.
    pub async fn answer_in_ui(&self, session_id: &str, value: Value) {
        let mut socket = self.socket().await;
        let client_id =
            socket.open("events", "$events", json!({})).await["value"]["clientId"].take();
        let request = socket
            .until("events", |item| item["type"] == "waterfall" && item["agentId"] == session_id)
            .await;
        let outcome = json!({"kind": "result", "value": value});
        let args =
            json!({"clientId": client_id, "eventId": request["eventId"], "outcome": outcome});
        self.call("$events/result", args).await;
    }
}

fn launch(home: &Path, port: u16, arguments: &[&str]) -> (Running, u16, String) {
    let mut command = tethered(dsh_program());
    command.args(["--profile", "web"]).args(arguments).args([
        "--no-open",
        "--port",
        &port.to_string(),
    ]);
    scripted(&mut command).env("DSH_HOME", home).stderr(Stdio::null());
    let mut process = Running(command.spawn().unwrap());
    let announced = process.line_after("dsh web: http://127.0.0.1:").expect("dsh did not start");
    let (port, token) = announced.split_once("/?token=").unwrap();
    (process, port.parse().unwrap(), token.trim().to_owned())
}
