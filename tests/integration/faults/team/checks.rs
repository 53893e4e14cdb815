//! Holds the evidence against the promises of `docs/security.md`, `docs/budgets.md` and `docs/deploy.md`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::callers::{Kind, Sent};
use super::evidence::{Counts, Evidence};
use super::stage::{BUDGET, TASK_RETENTION};
use crate::faults::storm::Fault;
use crate::support::*;

/// How long before a kill the model may have reported what the relay has yet to write, and how long after it
/// the model may go on.
const UNDER_WAY_MS: i64 = 1000;
/// How long a read can take that waits for another node, or for Redis.
const READ_MS: i64 = 5000;
/// The least time from a node's kill to its release, since its last beat can be a second old.
const SILENCE_MS: i64 = 3900;

pub fn problems(evidence: &Evidence) -> Vec<String> {
    let tasks = evidence
        .sent
        .iter()
        .filter_map(|sent| Some(format!("a task {}: {sent:?}", task_problem(sent, evidence)?)));
    tasks.chain(canaries(evidence)).chain(ledger(evidence)).chain(budget(evidence)).collect()
}

fn task_problem(sent: &Sent, evidence: &Evidence) -> Option<&'static str> {
    let is_its_prompt = |row: &&Vec<Option<String>>| {
        row[0].as_deref() == Some("user") && row[2].as_ref().unwrap().contains(&sent.mark)
    };
    let runs = evidence.rows.iter().filter(is_its_prompt).count();
    // The relay takes a moment to notice a dead worker, and a released node is down for longer.
    let met = |fault, before: i64| {
        let mut outages = evidence.outages.iter().filter(|outage| outage.fault == fault);
        outages.any(|outage| outage.began_at <= sent.heard_at && sent.sent_at - before <= outage.at)
    };
    let was_interrupted = met(Fault::Dsh, 2000) || met(Fault::Release, 0);
    let is_old = sent.heard_at - sent.sent_at > TASK_RETENTION.as_millis() as i64;
    let is_explained = match &sent.outcome {
        Ok(task) if task["metadata"]["dshAgent"]["reason"] == "budget" => sent.caller == "dee",
        Ok(task) => state(task) == "FAILED" && was_interrupted,
        Err(_) if sent.was_refused() => sent.caller == "dee",
        Err(_) if !sent.was_lost() => false,
        Err(error) => is_old || met(Fault::Release, 0) || was_taken_back(error, evidence),
    };
    let completed = sent.outcome.as_ref().ok().filter(|_| sent.has_completed());
    // While its node is down, the other reads it from Redis, which has no content.
    let is_from_redis = |task: &Value| {
        let mut stops =
            evidence.outages.iter().filter(|it| matches!(it.fault, Fault::Relay | Fault::Release));
        task.get("history").is_none()
            && stops.any(|it| (it.began_at..it.ended_at + READ_MS).contains(&sent.heard_at))
    };
    let has_answer = |task| is_whole(sent, task) || is_from_redis(task);
    let mut releases = evidence.outages.iter().filter(|it| it.fault == Fault::Release);
    let was_left_unanswered =
        releases.any(|it| sent.sent_at <= it.at && it.at + SILENCE_MS <= sent.answered_at);
    let rules = [
        (completed.is_some() || is_explained, "did not complete, and no fault explains it"),
        (completed.is_none_or(has_answer), "lacks its whole answer"),
        (runs <= 1 + usize::from(was_left_unanswered), "ran more than once"),
        (completed.is_none() || runs > 0, "is not in the mirror"),
        (!sent.was_refused() || runs == 0, "was refused, and ran"),
    ];
    rules.into_iter().find_map(|(holds, problem)| (!holds).then_some(problem))
}

/// When Redis loses a release, the released node can get its contexts back. The other must list their tasks.
fn was_taken_back(not_found: &Value, evidence: &Evidence) -> bool {
    let outages = |fault| evidence.outages.iter().filter(move |it| it.fault == fault);
    let lost_a_release = outages(Fault::Release).any(|release| {
        outages(Fault::Redis).any(|redis| (release.at..release.ended_at).contains(&redis.at))
    });
    lost_a_release && evidence.set_aside.contains(text(&not_found["data"][0]["metadata"]["taskId"]))
}

fn is_whole(sent: &Sent, task: &Value) -> bool {
    match sent.kind {
        Kind::Plain | Kind::Words => answer(task) == sent.expected,
        Kind::Subagent | Kind::Search => answer(task).contains(&sent.expected),
        Kind::Patch => {
            let diff = items(&task["artifacts"]).iter().find(|it| it["artifactId"] == "diff");
            diff.is_some_and(|diff| {
                let patch = STANDARD.decode(text(&diff["parts"][0]["raw"])).unwrap();
                diff["metadata"]["filesChanged"] == 1
                    && String::from_utf8_lossy(&patch).contains(&sent.expected)
            })
        }
    }
}

fn canaries(evidence: &Evidence) -> Vec<String> {
    let mut problems = Vec::new();
    for (name, heard) in &evidence.heard {
        let others = evidence.heard.iter().filter(|(other, _)| other != name);
        let secrets = others.map(|(other, _)| format!("canary-{other}"));
        let seen = secrets.chain(["scripted-key".to_owned()]).filter(|it| heard.contains(it));
        problems.extend(seen.map(|secret| format!("{name} has seen {secret}")));
    }
    problems
}

fn ledger(evidence: &Evidence) -> Vec<String> {
    let Evidence { usage, usage_after_storm: before, .. } = evidence;
    let mut problems = Vec::new();
    let (missing, under_way) =
        (before.served[0].minus(before.counted("boxed")), under_way(evidence));
    if missing.0.iter().zip(under_way.0).any(|(missing, most)| !(0..=most).contains(missing)) {
        problems.push(format!("the ledger lacks {missing:?}, and kills explain {under_way:?}"));
    }
    if usage.served[0].minus(usage.counted("boxed")) != missing {
        problems.push(format!("without faults the ledger went from {before:?} to {usage:?}"));
    }
    // Without a sandbox it counts the answers that dsh has logged.
    let is_answer =
        |row: &&Vec<Option<String>>| row[1].as_deref() == Some("plain") && row[3].is_some();
    let answers = evidence.rows.iter().filter(is_answer).count() as i64;
    let (counted, served) = (usage.counted("default").0, usage.served[1].0);
    if counted[3] != 7 * answers || counted.iter().zip(served).any(|(ours, all)| *ours > all) {
        problems.push(format!(
            "the default agent has {counted:?} of {served:?}, for {answers} answers"
        ));
    }
    problems
}

/// What the model has served around the kills of nodes and workers.
fn under_way(evidence: &Evidence) -> Counts {
    let mut kills = evidence.outages.clone();
    kills.retain(|it| matches!(it.fault, Fault::Relay | Fault::Release | Fault::Dsh));
    let is_near = |from: i64, to: i64| {
        kills.iter().any(|kill| (from - UNDER_WAY_MS..=to + UNDER_WAY_MS).contains(&kill.at))
    };
    let steps = evidence.served.windows(2).filter(|pair| is_near(pair[0].0, pair[1].0));
    steps.fold(Counts::default(), |sum, pair| sum.minus(pair[0].1.minus(pair[1].1)))
}

fn budget(evidence: &Evidence) -> Option<String> {
    let rows = evidence.usage.rows.iter().filter(|row| row["caller"] == "dee");
    let sum = |key| rows.clone().map(|row| row[key].as_u64().unwrap()).sum::<u64>();
    let (reported, estimated) = (sum("totalTokens"), sum("estimatedTokens"));
    // While Redis is down each node can spend what was left, and a task has two calls under way.
    let is_kept = reported + estimated >= BUDGET && reported <= 2 * (BUDGET + 2 * 127);
    (!is_kept).then(|| format!("the budget of {BUDGET} ended at {reported} and {estimated}"))
}

/// Spoils sound evidence in one way at a time, and expects the complaint.
pub fn assert_each_can_fail(evidence: &Evidence) {
    type Spoil = fn(&mut Evidence);
    let spoilers: [(&str, Spoil); 9] = [
        ("no fault explains it", |it| it.sent[0].outcome = Err(json!({}))),
        ("lacks its whole answer", |it| it.sent.iter_mut().for_each(|it| it.expected += "?")),
        ("more than once", |it| it.rows.extend(it.rows.clone())),
        ("not in the mirror", |it| it.rows.clear()),
        ("ann has seen canary-bob", |it| it.heard[0].1 = it.heard[1].1.clone()),
        ("the ledger lacks", |it| it.usage_after_storm.served[0] = Counts::default()),
        ("without faults", |it| it.usage.served[0].0[0] += 1),
        ("the default agent has", |it| it.usage.rows.retain(|row| row["agent"] != "default")),
        ("the budget of", |it| it.usage.rows.retain(|row| row["caller"] != "dee")),
    ];
    for (complaint, spoil) in spoilers {
        let mut spoiled = evidence.clone();
        spoil(&mut spoiled);
        let problems = problems(&spoiled);
        assert!(problems.iter().any(|it| it.contains(complaint)), "no check says {complaint:?}");
    }
}
