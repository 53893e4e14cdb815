//! By dsh's own log, no prompt ran twice, none that was refused ran, and none was dropped.

use super::may_be_forgotten;
use super::tasks::ended_at;
use crate::faults::evidence::Evidence;
use crate::faults::ledger::{GatewayPrompt, MissingSession, Promises};
use crate::support::*;

pub fn problems(promises: &Promises, evidence: &Evidence) -> Vec<String> {
    let count = |session: &str, kind: &str, mark: &str| {
        let events = evidence.logs.get(session).into_iter().flatten();
        events.filter(|it| it["type"] == kind && it["data"].to_string().contains(mark)).count()
    };
    let mut problems = Vec::new();
    let mut expect = |session: &str, mark: &str, at_most, is_missing| {
        let runs = count(session, "user/message", mark);
        if runs > at_most {
            problems.push(format!("the prompt {mark} of {session} ran {runs} times"));
        } else if runs == 0 && is_missing {
            problems.push(format!("the prompt {mark} of {session} never ran"));
        }
    };
    for promise in &promises.tasks {
        let task = &evidence.tasks[&promise.id];
        let must_show = state(task) == "COMPLETED"
            && !may_be_forgotten(evidence, promise.sent_at, ended_at(task));
        promise.marks.iter().for_each(|mark| expect(&promise.context, mark, 1, must_show));
        promise.refused.iter().for_each(|mark| expect(&promise.context, mark, 0, false));
    }
    for prompt in &promises.prompts {
        // dsh parks its queue at a crash, so it is enough that the prompt got that far.
        let is_queued = count(&prompt.session, "agent/inbox/spliced", &prompt.mark) > 0;
        let is_missing = !is_queued && must_be_logged(prompt, evidence);
        expect(&prompt.session, &prompt.mark, 1, is_missing);
    }
    for MissingSession { session, asked_at, missed_at } in &promises.missing {
        let is_forgotten = evidence.dsh_kills.iter().any(|it| (asked_at..=missed_at).contains(&it))
            && evidence.logs.get(session).is_none_or(Vec::is_empty);
        if !is_forgotten {
            problems.push(format!("session {session} was not found, and no kill explains it"));
        }
    }
    problems
}

/// dsh acknowledges a prompt before it writes it, which can take it seconds under load. But it
/// writes in order, so a kill explains a missing prompt only if the log has nothing between the two.
fn must_be_logged(prompt: &GatewayPrompt, evidence: &Evidence) -> bool {
    let Some(acknowledged_at) = prompt.acknowledged_at else { return false };
    let log = evidence.logs.get(&prompt.session).into_iter().flatten();
    let mut times = log.filter_map(|event| event["time"].as_i64());
    let next_event = times.find(|time| *time > acknowledged_at).unwrap_or(i64::MAX);
    !evidence.dsh_kills.iter().any(|kill| (prompt.sent_at..next_event).contains(kill))
}

/// Few seeds kill dsh before it has written a session or a prompt, so the evidence is made here.
fn problems_with(promises: &Promises, dsh_kills: &[i64], log: &[Value]) -> Vec<String> {
    let (dsh_kills, logs) = (dsh_kills.to_vec(), [("s".into(), log.to_vec())].into());
    problems(promises, &Evidence { dsh_kills, logs, ..Evidence::default() })
}

#[test]
fn a_missing_prompt_is_a_problem_unless_a_kill_took_the_log_from_there_on() {
    let (session, mark) = ("s".into(), "m".into());
    let prompt = GatewayPrompt { session, mark, sent_at: 10_000, acknowledged_at: Some(10_100) };
    let promises = Promises { prompts: vec![prompt], ..Promises::default() };
    let found = |dsh_kills: &[i64], times: &[i64]| {
        let log: Vec<_> = times.iter().map(|time| json!({"time": time})).collect();
        problems_with(&promises, dsh_kills, &log)
    };
    let complaint = ["the prompt m of s never ran"];
    assert_eq!(found(&[], &[]), complaint);
    assert_eq!(found(&[9_000], &[]), complaint);
    assert_eq!(found(&[10_300], &[9_900, 10_200]), complaint);
    assert!(found(&[14_000], &[]).is_empty());
    assert!(found(&[14_000], &[9_900, 18_000]).is_empty());
}

#[test]
fn a_missing_session_is_a_problem_unless_it_is_empty_and_dsh_was_killed_meanwhile() {
    let missing = MissingSession { session: "s".into(), asked_at: 10_000, missed_at: 15_000 };
    let promises = Promises { missing: vec![missing], ..Promises::default() };
    let found = |dsh_kills: &[i64], log: &[Value]| problems_with(&promises, dsh_kills, log);
    let complaint = ["session s was not found, and no kill explains it"];
    assert_eq!(found(&[], &[]), complaint);
    assert_eq!(found(&[9_000, 20_000], &[]), complaint);
    assert_eq!(found(&[10_200], &[json!({"type": "user/message"})]), complaint);
    assert!(found(&[10_200], &[]).is_empty());
}
