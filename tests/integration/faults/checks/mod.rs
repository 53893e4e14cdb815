//! Holds the evidence against the promises of `docs/reliability.md`.

mod mirror;
mod prompts;
mod spans;
mod tasks;

use super::evidence::Evidence;
use super::ledger::Promises;
use crate::support::*;

/// dsh sends events before they reach its disk, so a kill takes the end of a log with it. That is
/// usually a fraction of a second, and more on a busy machine.
const LOST_TAIL_MS: i64 = 3000;

pub fn problems(promises: &Promises, evidence: &Evidence) -> Vec<String> {
    let mut problems = tasks::problems(promises, evidence);
    problems.extend(prompts::problems(promises, evidence));
    for (session, log) in &evidence.logs {
        let found = [mirror::problems, spans::problems].map(|check| check(session, log, evidence));
        problems
            .extend(found.concat().iter().map(|problem| format!("session {session}: {problem}")));
    }
    problems
}

/// Whether dsh may have forgotten something that happened between these times.
fn may_be_forgotten(evidence: &Evidence, from: i64, to: i64) -> bool {
    evidence.dsh_kills.iter().any(|kill| (from..=to + LOST_TAIL_MS).contains(kill))
}

/// Spoils sound evidence in one way at a time, and expects the complaint.
pub fn assert_each_can_fail(promises: &Promises, evidence: &Evidence) {
    fn each_task(evidence: &mut Evidence, key: &str, value: Value) {
        evidence.tasks.values_mut().for_each(|task| task[key] = value.clone());
    }
    type Spoil = fn(&mut Evidence);
    let spoilers: [(&str, Spoil); 12] = [
        ("has not settled", |it| each_task(it, "status", json!({"state": "WORKING"}))),
        ("lacks its whole answer", |it| each_task(it, "artifacts", json!([]))),
        ("in Redis", |it| _ = it.in_redis.pop_first()),
        ("nobody was told of", |it| _ = it.in_redis.insert("surplus".into(), json!({}))),
        ("push receiver", |it| _ = it.last_pushed.pop_first()),
        ("ran 2 times", |it| it.logs.values_mut().for_each(|log| log.extend(log.clone()))),
        ("never ran", |it| it.logs.values_mut().for_each(Vec::clear)),
        ("has 0 rows", |it| it.rows.clear()),
        ("has 2 rows", |it| it.rows.extend(it.rows.clone())),
        ("the rollup", |it| it.rollups.iter_mut().for_each(|row| row["total_tokens"] = 1.into())),
        ("0 spans", |it| it.spans.retain(|_, span| span.name != "dsh-turn")),
        ("llm-request", |it| it.spans.retain(|_, span| span.name != "llm-request")),
    ];
    for (complaint, spoil) in spoilers {
        let mut spoiled = evidence.clone();
        spoil(&mut spoiled);
        let problems = problems(promises, &spoiled);
        assert!(problems.iter().any(|it| it.contains(complaint)), "no check says {complaint:?}");
    }
}
