//! The relay under test, as a process.

use std::fs::{self, File};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use rustix::process::Signal;

use super::*;

/// How to start a relay. It owns the folder that the relay runs in.
pub struct Setup {
    folder: tempfile::TempDir,
    /// The command that runs the relay, if any.
    wrapper: Vec<String>,
    arguments: Vec<&'static str>,
    environment: Vec<(String, String)>,
}

impl Setup {
    pub fn bare() -> Self {
        Self::in_folder(scratch())
    }

    pub fn in_folder(folder: tempfile::TempDir) -> Self {
        let (wrapper, arguments, environment) = Default::default();
        let setup = Self { folder, wrapper, arguments, environment };
        setup.set("data_dir", "data").set("server.port", "0")
    }

    /// Attached to the shared dsh.
    pub fn attached() -> Self {
        if runs_sandboxed() {
            return Self::launching().set("workers.linger", "1m");
        }
        Self::attached_to(&Dsh::shared().url())
    }

    pub fn attached_to(url: &str) -> Self {
        // Otherwise each relay would follow the sessions of every other test.
        Self::bare().set("dsh.url", url).set("dsh.follow", "false")
    }

    pub fn without_dsh() -> Self {
        Self::bare().set("dsh.enabled", "false")
    }

    pub fn launching() -> Self {
        let setup = Self::bare().set("dsh.command", dsh_program().to_str().unwrap());
        if runs_sandboxed() { setup.set("agent.sandbox.enabled", "true") } else { setup }
    }

    pub fn sandboxed() -> Self {
        Self::launching().set("agent.sandbox.enabled", "true")
    }

    pub fn on_a_blank_disk(&self) -> Self {
        Self {
            folder: scratch(),
            wrapper: self.wrapper.clone(),
            arguments: self.arguments.clone(),
            environment: self.environment.clone(),
        }
    }

    pub fn set(self, key: &str, value: &str) -> Self {
        self.env(&format!("DSH_RELAY__{}", key.replace('.', "__").to_uppercase()), value)
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn argument(mut self, argument: &'static str) -> Self {
        self.arguments.push(argument);
        self
    }

    /// Runs the relay through a shell script, in the relay's folder, which gets its command as `"$@"`.
    pub fn under(mut self, script: &str) -> Self {
        self.wrapper = ["/bin/sh", "-c", script, "sh"].map(str::to_owned).into();
        self
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn config(self, text: &str) -> Self {
        fs::write(self.folder.path().join("config.toml"), text).unwrap();
        self
    }

    /// Tokens named after their role or owner. Each token is its name followed by `-secret`.
    pub fn with_tokens(self) -> Self {
        let token =
            |name, role| format!("{{name = '{name}', token = '{name}-secret', role = '{role}'}}");
        let tokens = [
            token("ann", "client"),
            token("bob", "client"),
            token("admin", "admin"),
            token("hook", "webhook"),
        ];
        self.set("auth.tokens", &format!("[{}]", tokens.join(",")))
    }

    /// Adds the agent `second`, whose dsh the relay launches.
    pub fn with_second_agent(self) -> Self {
        let agents = "[{id = 'second', description = 'The other one', sandbox.enabled = false}]";
        self.set("dsh.command", dsh_program().to_str().unwrap()).set("agents", agents)
    }

    pub fn start(self) -> Relay {
        let (process, url) = self.spawn();
        let url = url.unwrap_or_else(|| panic!("the relay did not start:\n{}", self.log()));
        DATA_DIR.set(self.folder().join("data"));
        // A restart keeps the port, as it would for a user.
        let setup = self.set("server.port", url.rsplit(':').next().unwrap());
        Relay { process, client: A2a::new(&url.replace("0.0.0.0", "127.0.0.1")), setup }
    }

    /// Starts an [attached](Self::attached) one, whose way to dsh leads through the proxy.
    pub async fn start_behind_proxy(self) -> (Proxy, Relay) {
        if !runs_sandboxed() {
            let proxy = Proxy::to(Dsh::shared().port);
            let relay = self.set("dsh.url", &Dsh::shared().url_through(proxy.port)).start();
            return (proxy, relay);
        }
        let mut relay = self.start();
        // This starts the caller's worker, and makes no session.
        relay
            .caller("ann")
            .try_call("session/create", json!({"request": {"sessionId": "not an id"}}))
            .await;
        relay.kill();
        let proxy = interpose(&workers_of(&relay.folder().join("data")).pop().unwrap().0);
        relay.start_again();
        (proxy, relay)
    }

    /// The output of a relay that must refuse to start.
    pub fn refusal(self) -> String {
        let (mut process, url) = self.spawn();
        assert_eq!(url, None, "the relay started");
        assert_eq!(process.wait().code(), Some(1), "{}", self.log());
        self.log()
    }

    /// One of the relay's commands that needs no running relay. Returns its exit code and stdout.
    pub fn run(&self, arguments: &[&str]) -> (i32, String) {
        let mut command = Command::new(RELAY);
        scripted(isolate(&mut command)).args(arguments).envs(self.environment.clone());
        let output = command.current_dir(&self.folder).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    }

    /// Starts the relay and kills it, however far it has come.
    pub fn kill_after(&self, time: Duration) {
        let mut process = self.launch();
        std::thread::sleep(time);
        process.kill();
    }

    fn spawn(&self) -> (Running, Option<String>) {
        let mut process = self.launch();
        let url = process.line_after("listening on ");
        (process, url)
    }

    fn launch(&self) -> Running {
        let log =
            File::options().create(true).append(true).open(self.folder.path().join("log")).unwrap();
        let mut words = self.wrapper.iter().map(String::as_str).chain([RELAY]);
        let mut command = tethered(words.next().unwrap());
        scripted(&mut command).args(words).args(&self.arguments).envs(self.environment.clone());
        Running(command.current_dir(&self.folder).stderr(log).spawn().unwrap())
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }
}

/// Derefs to an A2A 1.0 client without a token.
pub struct Relay {
    pub process: Running,
    client: A2a,
    setup: Setup,
}

impl Relay {
    pub fn folder(&self) -> &Path {
        self.setup.folder.path()
    }

    pub fn workspace(&self, task: &Value) -> PathBuf {
        self.folder().join("data/workspaces").join(text(&task["contextId"]))
    }

    /// That of the default agent, on a relay without tokens.
    pub fn dsh_home(&self) -> PathBuf {
        let data = self.folder().join("data");
        if runs_sandboxed() { sandbox_of(&data, "default", "") } else { data }.join("dsh-home")
    }

    /// A path outside the workspaces, to which an agent can write if it is given full access. In a sandbox
    /// it is ann's, or without tokens the one caller's.
    pub fn outside(&self, name: &str) -> PathBuf {
        if !runs_sandboxed() {
            return self.folder().join(name);
        }
        let has_tokens = self.setup.environment.iter().any(|(name, _)| name.ends_with("TOKENS"));
        let (data, caller) = (self.folder().join("data"), if has_tokens { "ann" } else { "" });
        let path = data.join("workspaces").join(name);
        fs::create_dir_all(data.join("workspaces")).unwrap();
        let _ = std::os::unix::fs::symlink(
            sandbox_of(&data, "default", caller).join("workspaces").join(name),
            &path,
        );
        path
    }

    pub fn log(&self) -> String {
        self.setup.log()
    }

    /// The default mirror, once it has caught up with the journal.
    pub async fn mirror(&self) -> Database {
        self.caught_up("mirror").await;
        Database::connect(&format!("sqlite:{}", self.folder().join("data/mirror.db").display()))
            .await
    }

    /// Writes config.toml and waits for the relay to have read it.
    pub async fn reload(&self, config: &str) {
        let readings = || {
            self.log().matches("ed the settings").count()
                + self.log().matches("keeping the old").count()
        };
        let before = readings();
        fs::write(self.folder().join("config.toml"), config).unwrap();
        self.process.signal(Signal::HUP);
        eventually("the relay has read its settings", async || readings() > before).await;
    }

    pub fn run(&self, arguments: &[&str]) -> (i32, String) {
        self.setup.run(arguments)
    }

    pub fn kill(&mut self) {
        self.process.kill();
    }

    pub fn terminate(&mut self) -> ExitStatus {
        self.process.signal(Signal::TERM);
        self.process.wait()
    }

    pub fn start_again(&mut self) {
        assert!(self.try_to_start_again(), "the relay did not start again");
    }

    pub fn try_to_start_again(&mut self) -> bool {
        let (process, url) = self.setup.spawn();
        (self.process, self.client) = (process, A2a::new(&self.url));
        url.is_some()
    }

    /// The process id of the dsh that the relay launched last.
    pub fn dsh_pid(&self) -> u32 {
        self.pid_of("default")
    }

    pub fn pid_of(&self, agent: &str) -> u32 {
        let log = self.log();
        let named = if agent == "default" { String::new() } else { format!("agent={agent} ") };
        log.rsplit_once(&format!("started dsh {named}pid="))
            .unwrap()
            .1
            .lines()
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }

    /// One of the relay's other commands, pointed at this relay.
    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(RELAY);
        isolate(&mut command).arg(name).env("DSH_RELAY_URL", &self.url).current_dir(self.folder());
        command
    }
}

impl Deref for Relay {
    type Target = A2a;

    fn deref(&self) -> &A2a {
        &self.client
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        // They would linger beside the next tests.
        let lingers = runs_sandboxed()
            || self.setup.environment.iter().any(|(name, _)| name.ends_with("LINGER"));
        if lingers {
            end_workers(&self.folder().join("data"));
        }
        if std::thread::panicking() {
            eprintln!("the relay's log:\n{}", self.log());
        }
    }
}
