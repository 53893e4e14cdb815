//! A real Redis for one test. The relay is the user of `docs/task-stores.md`, with no more rights than that has.

use std::collections::BTreeMap;
use std::net::{TcpListener, TcpStream};

use ::redis::FromRedisValue;

use super::*;

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub struct Redis {
    process: Running,
    folder: tempfile::TempDir,
    pub port: u16,
}

impl Redis {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    pub fn start_with(arguments: &[&str]) -> Self {
        let (folder, port) = (scratch(), free_port());
        Self { process: launch(&folder, port, arguments), folder, port }
    }

    pub fn url(&self) -> String {
        Self::url_at(self.port)
    }

    pub fn url_at(port: u16) -> String {
        format!("redis://relay:PASSWORD@127.0.0.1:{port}")
    }

    pub fn as_store_of(&self, setup: Setup) -> Setup {
        setup.set("tasks.store", "redis").set("tasks.redis.url", &self.url())
    }

    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// With what it had at the last `SAVE`, if there was one.
    pub fn start_again(&mut self) {
        self.process = launch(&self.folder, self.port, &[]);
    }

    pub fn connect(&self) -> ::redis::Connection {
        ::redis::Client::open(("127.0.0.1", self.port)).unwrap().get_connection().unwrap()
    }

    pub fn run<T: FromRedisValue>(&self, words: &[&str]) -> T {
        ::redis::cmd(words[0]).arg(&words[1..]).query(&mut self.connect()).unwrap()
    }

    /// How often each command ran since the last call, apart from those that set up a connection.
    pub fn take_counts(&self) -> BTreeMap<String, u64> {
        let info: String = self.run(&["INFO", "commandstats"]);
        self.run::<()>(&["CONFIG", "RESETSTAT"]);
        let counts = info.lines().filter_map(|line| {
            let (name, rest) = line.strip_prefix("cmdstat_")?.split_once(":calls=")?;
            Some((name.to_owned(), rest.split(',').next()?.parse().ok()?))
        });
        let is_ours = |name: &str| {
            ["auth", "client", "config", "info"].iter().any(|own| name.starts_with(own))
        };
        counts.filter(|(name, _)| !is_ours(name)).collect()
    }
}

fn launch(folder: &tempfile::TempDir, port: u16, arguments: &[&str]) -> Running {
    let (_, rest) = include_str!("../../../docs/task-stores.md").split_once("ACL SETUSER").unwrap();
    let user = rest.split_once("```").unwrap().0.split_whitespace().filter(|word| *word != "\\");
    let mut command = tethered("redis-server");
    command.args(arguments).arg("--user").args(user.map(|word| word.trim_matches('\'')));
    command.args([
        "--bind",
        "127.0.0.1",
        "--save",
        "",
        "--logfile",
        "log",
        "--port",
        &port.to_string(),
    ]);
    let mut process = Running(command.current_dir(folder).spawn().unwrap());
    while TcpStream::connect(("127.0.0.1", port)).is_err() {
        assert!(process.0.try_wait().unwrap().is_none(), "redis-server did not start");
        std::thread::sleep(Duration::from_millis(10));
    }
    process
}
