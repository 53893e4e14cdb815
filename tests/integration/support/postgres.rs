//! A real PostgreSQL for one test, which may stop it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use super::*;

pub struct Postgres {
    folder: tempfile::TempDir,
    port: u16,
}

impl Postgres {
    pub fn start() -> Self {
        // Not in `target`, which the user that it runs as may be unable to reach.
        let postgres = Self { folder: tempfile::tempdir().unwrap(), port: free_port() };
        fs::set_permissions(&postgres.folder, Permissions::from_mode(0o755)).unwrap();
        postgres.start_again();
        postgres
    }

    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/relay", self.port)
    }

    /// Without a checkpoint, so the next start recovers as from a crash.
    pub fn kill(&self) {
        assert!(self.script("stop"), "PostgreSQL did not stop");
    }

    pub fn start_again(&self) {
        assert!(self.script("start"), "PostgreSQL did not start");
    }

    fn script(&self, action: &str) -> bool {
        let mut script =
            Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/test-database"));
        script.args([action, "postgres"]).arg(self.folder.path().join("postgres"));
        script.arg(self.port.to_string()).status().unwrap().success()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.script("stop");
    }
}
