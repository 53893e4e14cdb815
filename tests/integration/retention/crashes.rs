//! SIGKILL at random moments of the migration of files, and of pruning.

use std::time::{Duration, Instant};

use super::*;
use crate::release::Release;

const KILLS: usize = 20;

async fn number(db: &mut Database, query: &str) -> usize {
    db.run(&format!("SELECT CAST(({query}) AS TEXT)")).await[0][0]
        .as_ref()
        .unwrap()
        .parse()
        .unwrap()
}

#[tokio::test]
#[ignore = "takes long; scripts/test-all runs it"]
async fn a_migration_that_is_killed_again_and_again_leaves_every_task_whole() {
    let release = Release::first();
    let (setup, _inbox) = release.install(Setup::without_dsh().with_tokens()).await;
    let path = setup.folder().join("data/relay.db");
    let connect = async || Database::connect(&format!("sqlite:{}", path.display())).await;
    // Every tenth has the file of the one before.
    let (model, mut files) = (release.task("ann-attached"), Vec::<Vec<u8>>::new());
    let parts = items(&model["history"][0]["parts"]);
    let index = parts.iter().position(|part| part["raw"].is_string()).unwrap();
    let (id, mut db) = (text(&model["id"]), connect().await);
    db.run("BEGIN").await;
    for n in 0..1000 {
        files.push(if n % 10 == 9 { files[n - 1].clone() } else { noise(60_000) });
        let raw = file_part(&files[n])["raw"].take();
        db.run(&format!(
            "INSERT INTO tasks SELECT 'copy-{n}', owner, context_id, session_id, state, status_at, unfinished, revision,
                json_set(replace(record, id, 'copy-{n}'), '$.task.history[0].parts[{index}].raw', '{}')
            FROM tasks WHERE id = '{id}'",
            text(&raw)
        ))
        .await;
    }
    db.run("COMMIT; PRAGMA wal_checkpoint(TRUNCATE)").await;
    drop(db);
    let size = path.metadata().unwrap().len();

    // The first kills come while the schema changes. Each life is longer, until one gets some files moved.
    let (mut life, mut left, mut midway) = (20, files.len(), 0);
    while midway < KILLS && left > 0 {
        setup.kill_after(Duration::from_millis(fastrand::u64(life / 2..life)));
        let inline =
            r#"SELECT count(*) FROM tasks WHERE id LIKE 'copy-%' AND instr(record, '"raw":"')"#;
        let before = std::mem::replace(&mut left, number(&mut connect().await, inline).await);
        match before - left {
            0 => life += life / 8,
            moved => (life, midway) = (if moved > 30 { life - life / 8 } else { life }, midway + 1),
        }
    }
    assert!(midway > 2, "only {midway} kills came in the middle");

    let (relay, mut db) = (setup.start(), connect().await);
    let ann = relay.caller("ann");
    for is_migrated in [false, true] {
        for (n, bytes) in files.iter().enumerate().rev() {
            let mut expected: Value =
                serde_json::from_str(&model.to_string().replace(id, &format!("copy-{n}"))).unwrap();
            expected["history"][0]["parts"][index]["raw"] = file_part(bytes)["raw"].take();
            assert!(ann.get(&expected).await == expected, "copy-{n}, migrated: {is_migrated}");
        }
        eventually("it is done", async || {
            number(&mut db, "SELECT count(*) FROM file_migration").await == 0
        })
        .await;
        relay.prune("").await;
    }
    assert_eq!(
        number(&mut db, "SELECT count(DISTINCT sha256) FROM task_files").await,
        relay.stored_files().len()
    );
    assert_eq!(db.run("PRAGMA integrity_check").await, [[Some("ok".to_owned())]]);
    assert!(path.metadata().unwrap().len() < size / 10);
}

#[tokio::test]
#[ignore = "takes long; scripts/test-all runs it"]
async fn pruning_that_is_killed_again_and_again_leaves_every_kept_task_whole() {
    let mut relay =
        Setup::launching().set("workers.linger", "1m").set("workers.recent_sessions", "8").start();
    let (shared, old) = (noise(1000), unique());
    let send = async |relay: &Relay, word: &str| {
        let own = format!("{word} {}", unique());
        relay
            .send(attach(
                attach(message(&format!("{}\n", write("a.txt", &own))), &shared),
                own.as_bytes(),
            ))
            .await
    };
    // Each round of pruning gets three more contexts.
    let (mut doomed, mut ends) = (Vec::new(), Vec::new());
    for _ in 0..=KILLS {
        for _ in 0..3 {
            doomed.push(send(&relay, &old).await);
        }
        ends.push(Instant::now());
    }
    tokio::time::sleep(Duration::from_secs(10)).await;
    let mut kept = vec![relay.send(attach(message("@count"), &shared)).await];
    kept.extend([send(&relay, "kept").await, send(&relay, "kept").await]);
    kept.push(relay.send(attach(message(&colour_question()), &shared)).await);
    let kept_files = plain_files_with(&relay, "kept ").len();

    let older_than =
        |end: Instant| format!("tasks={0}ms&workspaces={0}ms", end.elapsed().as_millis());
    let began = Instant::now();
    relay.prune(&older_than(ends[0])).await;
    let (mut round, mut midway) = (began.elapsed(), 0);
    for end in &ends[1..] {
        let path = format!("/admin/prune?{}", older_than(*end));
        let pruning =
            async { relay.request(reqwest::Method::POST, &path).send().await?.bytes().await };
        match tokio::time::timeout(round.mul_f64(fastrand::f64()), pruning).await {
            Ok(_) => round = round.mul_f64(0.8),
            Err(_) => midway += 1,
        }
        relay.kill();
        relay.start_again();
        for task in &kept {
            assert!(relay.get(task).await == *task);
        }
        for task in &doomed {
            assert!(is_gone(&relay, task).await || relay.get(task).await == *task);
        }
    }
    assert!(midway > KILLS / 4, "only {midway} kills came in the middle");

    // What a round has left half done, the next one finishes.
    let (end, mut db) = (ends[KILLS] + Duration::from_secs(3), Database::journal_of(&relay).await);
    eventually("only the kept ones are left", async || {
        relay.prune(&older_than(end)).await;
        number(&mut db, "SELECT count(*) FROM contexts").await == kept.len()
    })
    .await;
    assert_eq!(plain_files_with(&relay, &old), Vec::<PathBuf>::new());
    assert!(plain_files_with(&relay, "kept ").len() >= kept_files);
    assert_eq!((relay.listed(json!({})).await.1, relay.stored_files().len()), (4, 3));
    assert_eq!(answer(&relay.send(after(&kept[0], "@count")).await), "prompts seen: 2");
    assert_eq!(state(&relay.send(to(&kept[3], "red")).await), "COMPLETED");
}
