//! By dsh's own log, no prompt ran twice, none that was refused ran, and none was dropped.

use super::may_be_forgotten;
use super::tasks::ended_at;
use crate::faults::evidence::Evidence;
use crate::faults::ledger::{MissingSession, Promises};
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
        let is_kept = |at| !may_be_forgotten(evidence, prompt.sent_at, at);
        let is_missing = !is_queued && prompt.acknowledged_at.is_some_and(is_kept);
        expect(&prompt.session, &prompt.mark, 1, is_missing);
    }
    for MissingSession { session, asked_at, created_at } in &promises.missing {
        let is_forgotten = may_be_forgotten(evidence, *asked_at, *created_at)
            && evidence.logs.get(session).is_none_or(Vec::is_empty);
        if !is_forgotten {
            problems.push(format!("session {session} was not found, and no kill explains it"));
        }
    }
    problems
}

// Few seeds kill dsh just as it creates a session, so the evidence is made here.
#[test]
fn a_missing_session_is_a_problem_unless_it_is_empty_and_dsh_was_killed_just_then() {
    let missing = MissingSession { session: "s".into(), asked_at: 10_000, created_at: 10_100 };
    let promises = Promises { missing: vec![missing], ..Promises::default() };
    let found = |dsh_kills: &[i64], log: &[Value]| {
        let (dsh_kills, logs) = (dsh_kills.to_vec(), [("s".into(), log.to_vec())].into());
        problems(&promises, &Evidence { dsh_kills, logs, ..Evidence::default() })
    };
    let complaint = ["session s was not found, and no kill explains it"];
    assert_eq!(found(&[], &[]), complaint);
    assert_eq!(found(&[9_000, 20_000], &[]), complaint);
    assert_eq!(found(&[10_200], &[json!({"type": "user/message"})]), complaint);
    assert!(found(&[10_200], &[]).is_empty());
}
