//! A real Redis for one test.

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
    port: u16,
}

impl Redis {
    pub fn start() -> Self {
        let (folder, port) = (scratch(), free_port());
        Self { process: launch(&folder, port), folder, port }
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn as_store_of(&self, setup: Setup) -> Setup {
        setup.set("tasks.store", "redis").set("tasks.redis.url", &self.url())
    }

    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// With what it had at the last `SAVE`, if there was one.
    pub fn start_again(&mut self) {
        self.process = launch(&self.folder, self.port);
    }

    pub fn connect(&self) -> ::redis::Connection {
        ::redis::Client::open(self.url()).unwrap().get_connection().unwrap()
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
        let is_ours =
            |name: &str| ["client", "config", "info"].iter().any(|own| name.starts_with(own));
        counts.filter(|(name, _)| !is_ours(name)).collect()
    }
}

fn launch(folder: &tempfile::TempDir, port: u16) -> Running {
    let mut command = tethered("redis-server");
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
