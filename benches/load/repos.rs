//! A cached checkout and a diff beside plain git's, and `send --repo` with a large repository.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant, UNIX_EPOCH};

use crate::servers::peak_memory;
use crate::support::*;
use crate::table::{self, figure, quantile};

const FILES: usize = 20_000;
const EDITED: usize = 200;
const ROUNDS: usize = 21;

fn name(number: usize) -> String {
    format!("part{}/module{}/file{number}.rs", number / 1000, number / 20)
}

fn source() -> String {
    (0..60)
        .map(|_| format!("    let value_{} = compute({});\n", fastrand::u16(..), fastrand::u8(..)))
        .collect()
}

/// Half are changed, a quarter deleted, and a quarter new.
fn edit(folder: &Path) {
    for (count, number) in (0..FILES).step_by(FILES / EDITED).enumerate() {
        match count % 4 {
            0 => fs::remove_file(folder.join(name(number))).unwrap(),
            1 => write_file(folder, &format!("{}.new", name(number)), source()),
            _ => write_file(folder, &name(number), source()),
        }
    }
}

/// So that neither pays for the other's writes.
fn settle_disk() {
    Command::new("sync").status().unwrap();
    std::thread::sleep(Duration::from_secs(1));
}

/// A diff reads again whichever files git wrote in the same second as its index. So the rounds' checkouts
/// begin at points that are spread evenly over the clock's second.
fn wait_for_start_of(round: usize) {
    let now = UNIX_EPOCH.elapsed().unwrap().subsec_millis() as usize;
    let wait = (1000 + 1000 * round / ROUNDS - now) % 1000;
    std::thread::sleep(Duration::from_millis(wait as u64));
}

fn ms(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e3
}

/// With a mirror as its cache.
fn plain_git(cache: &Path, certificate: &Path, round: usize) -> [f64; 2] {
    let folder = scratch();
    settle_disk();
    wait_for_start_of(round);
    let began = Instant::now();
    let mut fetch = git_command(cache);
    assert!(
        fetch
            .args(["fetch", "--quiet"])
            .env("GIT_SSL_CAINFO", certificate)
            .env("no_proxy", "*")
            .status()
            .unwrap()
            .success()
    );
    git(folder.path(), &format!("clone --quiet {} .", cache.display()));
    let checkout = ms(began);
    edit(folder.path());
    settle_disk();
    let began = Instant::now();
    git(folder.path(), "add --all");
    git(folder.path(), "diff --cached --binary --output=.git/patch HEAD");
    [checkout, ms(began)]
}

/// As its log has them: each from the session's asking for it to its answer.
async fn by_relay(relay: &Relay, round: usize) -> [f64; 2] {
    settle_disk();
    wait_for_start_of(round);
    let first = relay.send(with_repo(&colour_question(), "app")).await;
    edit(&relay.workspace(&first));
    settle_disk();
    let task = relay.send(to(&first, "red")).await;
    assert_eq!(diff_of(&task)["metadata"]["filesChanged"], EDITED);
    relay.request(reqwest::Method::DELETE, &relay.of_context(&task, "")).send().await.unwrap();
    ["checked out", "made a diff"].map(|event| {
        let logged = relay.log();
        let time = logged.rsplit_once(event).unwrap().1.split_once("ms=").unwrap().1;
        time.split_whitespace().next().unwrap().parse().unwrap()
    })
}

pub async fn run() {
    let (server, cache) = (GitServer::start(), scratch());
    (0..FILES).for_each(|number| write_file(&server.repo(), &name(number), source()));
    commit(&server.repo(), &[(".gitignore", "target\n")]);
    git(&server.repo(), "gc --quiet");
    git(cache.path(), &format!("clone --quiet --mirror {} .", server.repo().display()));
    git(cache.path(), &format!("config remote.origin.url {}", server.url("public")));
    let relays = [Setup::launching(), Setup::sandboxed()].map(|it| server.serve(it).start());
    let mut rounds = Vec::new();
    for round in 0..=ROUNDS {
        rounds.push([
            plain_git(cache.path(), &server.certificate(), round),
            by_relay(&relays[0], round).await,
            by_relay(&relays[1], round).await,
        ]);
    }
    table::head([
        "ms, with 20,000 files",
        "Plain git",
        "The relay",
        "Ratio",
        "In a sandbox",
        "Ratio",
    ]);
    for (step, name) in ["A cached checkout", "A diff of 200 files"].into_iter().enumerate() {
        // The first round fills the caches.
        let [plain, open, sandboxed] = [0, 1, 2]
            .map(|who| quantile(rounds[1..].iter().map(|it| it[who][step]).collect(), 0.5));
        table::row(name, [plain, open, open / plain, sandboxed, sandboxed / plain].map(figure));
    }
    large(&relays[1]);
}

fn large(relay: &Relay) {
    let repo = scratch();
    (0..500)
        .for_each(|number| write_file(repo.path(), &format!("assets/{number}"), noise(1_000_000)));
    commit(repo.path(), &[("a.txt", "alpha\n")]);
    git(repo.path(), "gc --quiet");
    write_file(repo.path(), "a.txt", "uncommitted\n");
    let prompt = tool("bash", json!({"command": "echo more >> a.txt", "description": "d"}));
    let (mut send, began) = (relay.command("send"), Instant::now());
    let sent = send
        .args(["--repo", ".", "--diff", ".git/patch", &prompt])
        .current_dir(&repo)
        .output()
        .unwrap();
    let seconds = began.elapsed().as_secs_f64();
    assert!(sent.status.success(), "{sent:?}");
    git(repo.path(), "apply .git/patch");
    assert_eq!(fs::read_to_string(repo.path().join("a.txt")).unwrap(), "uncommitted\nmore\n");
    table::head(["send --repo . --diff", "Seconds", "Peak MiB of the relay"]);
    table::row(
        "500 MB that do not compress",
        [seconds, peak_memory(relay.process.0.id()) / 1024.0].map(figure),
    );
}
