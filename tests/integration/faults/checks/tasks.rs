//! Every acknowledged task has ended as it should, and Redis and its push receiver know how.

use crate::faults::evidence::Evidence;
use crate::faults::ledger::{Promise, Promises, has_ended};
use crate::support::*;

pub fn problems(promises: &Promises, evidence: &Evidence) -> Vec<String> {
    let unkept = promises.tasks.iter().filter_map(|promise| {
        let task = &evidence.tasks[&promise.id];
        Some(format!("a task {}: {task}", problem(promise, task, evidence)?))
    });
    let surplus = evidence.in_redis.keys().filter(|id| !evidence.tasks.contains_key(*id));
    unkept.chain(surplus.map(|id| format!("nobody was told of the task {id}"))).collect()
}

pub fn ended_at(task: &Value) -> i64 {
    let time = task["status"]["timestamp"].as_str().and_then(|time| time.parse().ok());
    time.map_or(0, jiff::Timestamp::as_millisecond)
}

fn problem(promise: &Promise, task: &Value, evidence: &Evidence) -> Option<&'static str> {
    let (ending, words) = (state(task), answer(task));
    let is_whole = match &promise.file {
        Some(file) => words.starts_with(&promise.answer) && evidence.files.contains(file),
        None => words == promise.answer,
    };
    let met_a_kill = |kill| (promise.sent_at..=ended_at(task)).contains(kill);
    let was_interrupted = task["metadata"]["dshAgent"]["reason"] == "interrupted"
        && evidence.dsh_kills.iter().any(met_a_kill);
    let number = ["COMPLETED", "FAILED", "CANCELED"].iter().position(|it| *it == ending);
    let stored = evidence.in_redis.get(&promise.id).map(|task| &task["status"]["state"]);
    let pushed = evidence.last_pushed.get(&promise.id).and_then(|last| last.get("statusUpdate"));
    let rules = [
        (has_ended(task), "has not settled"),
        (promise.told.as_ref().is_none_or(|told| told == ending), "changed after its end"),
        (ending != "COMPLETED" || is_whole, "lacks its whole answer"),
        (ending != "FAILED" || was_interrupted, "failed, and no kill of dsh explains it"),
        (ending != "CANCELED" || promise.may_be_canceled, "was canceled by nobody"),
        (number.is_some_and(|at| stored == Some(&json!(3 + at))), "lacks its last state in Redis"),
        (
            promise.push.is_none() || pushed.map(state) == Some(ending),
            "left its push receiver waiting",
        ),
    ];
    rules.into_iter().find_map(|(holds, problem)| (!holds).then_some(problem))
}
