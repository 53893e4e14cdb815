//! A real PostgreSQL for one test, which may stop it, and a PgBouncer for it.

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

    /// In transaction mode, and otherwise with its default settings. Returns its URL too.
    pub async fn pgbouncer(&self) -> (Running, String) {
        let (port, folder) = (free_port(), self.folder.path());
        let settings = format!(
            "[databases]\nrelay = host=127.0.0.1 port={}\n[pgbouncer]\npool_mode = transaction\n\
             listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = trust\nauth_file = users\n",
            self.port
        );
        write_file(folder, "pgbouncer.ini", settings);
        write_file(folder, "users", r#""postgres" """#);
        let mut command = tethered("/usr/sbin/pgbouncer");
        // It refuses to run as root.
        command.args(rustix::process::getuid().is_root().then_some("--user=postgres"));
        let process =
            command.args(["--quiet", "pgbouncer.ini"]).current_dir(folder).spawn().unwrap();
        let is_up = async || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok();
        eventually("PgBouncer listens", is_up).await;
        (Running(process), format!("postgres://postgres@127.0.0.1:{port}/relay"))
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
