//! A data folder on a small tmpfs, in a mount namespace of the relay's own, that really fills up.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use reqwest::{Method, Response};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

const ON_A_SMALL_DISK: &str = r#"mkdir -p data
exec bwrap --dev-bind / / --size 16000000 --tmpfs "$PWD/data" sh -c 'echo $$ >pid; exec "$@"' sh "$@""#;

struct Disk {
    relay: Pid,
    /// The data folder as the relay sees it.
    path: PathBuf,
}

impl Disk {
    fn of(relay: &Relay) -> Self {
        let pid = fs::read_to_string(relay.folder().join("pid")).unwrap().trim().parse().unwrap();
        let path = format!("/proc/{pid}/root{}/data", relay.folder().display()).into();
        Self { relay: Pid::from_raw(pid).unwrap(), path }
    }

    fn fill(&self) {
        let mut filler = File::create(self.path.join("filler")).unwrap();
        let error =
            io::copy(&mut io::Read::take(io::repeat(1), 32 << 20), &mut filler).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::StorageFull);
    }

    fn make_room(&self) {
        fs::remove_file(self.path.join("filler")).unwrap();
    }

    /// Copies the databases as a crash at this moment would leave them, and checks them.
    async fn copy_intact(&self, folder: &Path) {
        fs::create_dir_all(folder).unwrap();
        kill_process(self.relay, Signal::STOP).unwrap();
        for name in ["relay.db", "relay.db-wal", "mirror.db", "mirror.db-wal"] {
            if self.path.join(name).exists() {
                fs::copy(self.path.join(name), folder.join(name)).unwrap();
            }
        }
        kill_process(self.relay, Signal::CONT).unwrap();
        for name in ["relay.db", "mirror.db"] {
            let mut db =
                Database::connect(&format!("sqlite:{}", folder.join(name).display())).await;
            assert_eq!(db.run("PRAGMA integrity_check").await, [[Some("ok".to_owned())]], "{name}");
        }
    }
}

async fn assert_names_the_disk(response: Response) {
    assert_eq!(response.status(), 503);
    assert!(response.headers().contains_key("retry-after"));
    assert_contains(response.text().await.unwrap(), "disk is full");
}

/// Each of these sessions has one reply.
async fn assert_mirrored_once(relay: &Relay, mirror: &Path, sessions: &[String]) {
    relay.caught_up("mirror").await;
    let mut db = Database::connect(&format!("sqlite:{}", mirror.display())).await;
    for session in sessions {
        assert_eq!((db.messages(session).await.len(), db.totals(session).await), (1, (1, 100)));
    }
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn a_full_disk_is_named_and_loses_nothing_that_was_acknowledged() {
    let relay = Setup::attached().under(ON_A_SMALL_DISK).start();
    let disk = Disk::of(&relay);
    let before = relay.send(message("before")).await;
    let mut events = relay.stream(message("@stream 100 30")).await;
    let running = events.answering().await;
    let batch = |session: &str| Log::new(session).says("a", &"x".repeat(20_000)).batch(..);
    let mut sessions = vec![unique()];
    relay.deliver(batch(&sessions[0])).await;
    relay.caught_up("mirror").await;
    disk.fill();

    // SQLite goes on for as long as its files have room inside them.
    let refused_session = loop {
        let session = unique();
        let request = relay.request(Method::POST, "/webhooks/dsh").json(&batch(&session));
        let response = request.send().await.unwrap();
        if response.status() != 200 {
            assert_names_the_disk(response).await;
            break session;
        }
        sessions.push(session);
    };
    let refused =
        in_context(text(&before["contextId"]), &format!("@count {}", "x".repeat(100_000)));
    assert_names_the_disk(relay.post("SendMessage", json!({"message": refused})).await).await;
    assert_eq!(events.end().await.answer(), numbered(100));
    assert_eq!(relay.fetch("/readyz").await.status(), 503);
    assert_eq!(relay.get(&before).await, before);
    let with_file = json!({"message": attach(message("hi"), &noise(100_000))});
    assert_names_the_disk(relay.post("SendMessage", with_file).await).await;
    assert_eq!((relay.metric("disk_up").await, relay.metric("journal_up").await), (0.0, 0.0));
    for part in ["Disk", "Journal"] {
        let health = relay.health_of(part).await;
        assert_eq!(health["isUp"], false);
        assert_contains(health, "disk is full");
    }
    let (code, findings) =
        Setup::without_dsh().set("data_dir", disk.path.to_str().unwrap()).run(&["doctor"]);
    assert_contains(findings, "the disk is full");
    assert_eq!(code, 1);

    // A relay that dies now, and starts again on a larger disk.
    let moved = Setup::attached();
    disk.copy_intact(&moved.folder().join("data")).await;
    let moved = moved.start();
    assert_eq!(moved.get(&before).await, before);
    assert_eq!(answer(&moved.settled(&running).await), numbered(100));
    assert_mirrored_once(&moved, &moved.folder().join("data/mirror.db"), &sessions).await;
    drop(moved);

    // And the one that lives to see room again.
    disk.make_room();
    eventually("it is ready", async || relay.fetch("/readyz").await.status() == 200).await;
    assert_eq!(answer(&relay.settled(&running).await), numbered(100));
    assert_eq!(answer(&relay.send(refused).await), "prompts seen: 1");
    assert_eq!(relay.deliver(batch(&refused_session)).await, 1);
    sessions.push(refused_session);
    relay.caught_up("mirror").await;
    let copy = scratch();
    disk.copy_intact(copy.path()).await;
    assert_mirrored_once(&relay, &copy.path().join("mirror.db"), &sessions).await;
}
