//! Work that outlives a turn: subagents, goals, jobs and schedules.

use crate::support::*;

fn subagent(prompt: &str) -> String {
    tool("subagent", json!({"description": "Helper", "prompt": prompt}))
}

fn job(command: &str) -> String {
    tool("bash", json!({"description": "Job", "command": command, "run_in_background": true}))
}

/// A cancel has left nothing that runs, and nothing that the next task would hear.
async fn assert_stopped(relay: &A2a, task: &Value) {
    assert_eq!(state(&relay.cancel(task).await), "CANCELED");
    assert!(!Dsh::shared().is_busy(text(&task["contextId"])).await);
    let next = relay.stream(after(task, "@count")).await.end().await;
    assert_eq!(next.answer(), "prompts seen: 1");
}

#[tokio::test]
async fn a_task_waits_for_its_children_and_forwards_their_tools() {
    let relay = Setup::attached().start();
    let writer = subagent(&tool("write", json!({"file_path": "child.txt", "content": "x"})));
    let mut events = relay
        .stream(message(&format!("{writer}\n{}", subagent("@stream 20 50"))))
        .await
        .end()
        .await;
    assert_eq!(events.states(), ["WORKING", "COMPLETED"]);
    assert_contains(events.answer(), "Created file");
    assert!(events.answer().ends_with(&numbered(20)), "{}", events.answer());

    let task = events.task().await;
    let (calls, results) = (events.updates("tool-call"), events.updates("tool-result"));
    let from_child = |update: &&&Value| update["metadata"]["dshAgent"].get("source").is_some();
    let source = &calls.iter().find(from_child).unwrap()["metadata"]["dshAgent"]["source"];
    assert_eq!(
        (&source["parentSessionId"], &source["parentCallId"]),
        (&task["contextId"], &status_data(calls[0])["callId"])
    );
    assert_contains(&status_data(results[0])["result"], text(&source["sessionId"]));
    assert_eq!(results.iter().filter(from_child).count(), 1);

    // A message wakes the child again, in a later task.
    let wake =
        tool("send_message", json!({"agent_id": source["sessionId"], "message": "once more"}));
    let later = relay.stream(after(&task, &wake)).await.end().await;
    assert_contains(later.answer(), "once more");
    assert_eq!(later.updates("tool-call").len(), 1);
}

#[tokio::test]
async fn a_fork_does_not_repeat_its_parents_tool_events() {
    let relay = Setup::attached().start();
    let first =
        relay.send(message(&tool("write", json!({"file_path": "a", "content": "x"})))).await;
    let fork = tool("subagent_fork", json!({"description": "Fork", "prompt": "forked words"}));
    let events = relay.stream(after(&first, &fork)).await.end().await;
    assert_contains(events.answer(), "echo: forked words");
    assert_eq!(events.updates("tool-call").len(), 1);
}

#[tokio::test]
async fn a_killed_relay_goes_on_waiting_for_a_child() {
    let mut relay = Setup::attached().start();
    let task = relay.submit(message(&subagent("@stream 60 50"))).await;
    relay.when(&task, |task| answer(task).contains("started subagent")).await;
    relay.kill();
    relay.start_again();
    assert!(answer(&relay.settled(&task).await).ends_with(&numbered(60)));
}

#[tokio::test]
async fn a_cancel_stops_the_children_and_the_turn_that_this_wakes() {
    let relay = Setup::attached().start();
    let endless = subagent("@stream 100000 50");
    let task = relay.submit(message(&format!("{endless}\n{endless}"))).await;
    relay.when(&task, |task| answer(task).contains("started subagent")).await;
    assert_stopped(&relay, &task).await;
}

#[tokio::test]
async fn a_task_lasts_while_an_armed_goal_drives_it() {
    let relay = Setup::attached().start();
    let goal =
        |objective| tool("create_goal", json!({"objective": objective, "max_goal_rounds": 2}));
    let task = relay.send(message(&goal("count"))).await;
    assert_eq!((state(&task), answer(&task).contains("Round: 2/2")), ("COMPLETED", true));

    // Running out of tokens disarms a goal and leaves it active.
    let task = relay.send(message(&goal("@maxtokens"))).await;
    assert_eq!((state(&task), answer(&task).matches("cut off").count()), ("COMPLETED", 1));

    let task = relay.submit(message(&goal("@stream 100000 50"))).await;
    relay.when(&task, |task| answer(task).contains("w1 ")).await;
    assert_stopped(&relay, &task).await;
}

#[tokio::test]
async fn a_task_does_not_wait_for_a_schedule_or_take_its_turn() {
    let (relay, dsh) = (Setup::attached().start(), Dsh::shared());
    let schedule = tool(
        "schedule_create",
        json!({"prompt": "@stream 40 50", "title": "Later", "after_seconds": 3}),
    );
    let task = relay.send(message(&schedule)).await;
    let session = text(&task["contextId"]);
    assert_eq!((state(&task), answer(&task).contains("w0 ")), ("COMPLETED", false));
    eventually("the schedule fires", async || dsh.events(session, "turn/start").await.len() == 2)
        .await;
    assert_eq!(answer(&relay.send(after(&task, "mine")).await), "echo: mine");
}

#[tokio::test]
#[ignore = "needs dsh's sandbox; scripts/test-all runs it"]
async fn a_task_waits_for_its_jobs_up_to_a_timeout() {
    let relay = Setup::attached().set("agent.job_timeout", "5s").start();
    let task = relay.send(message(&job("sleep 1"))).await;
    assert_contains(answer(&task), "finished [status: completed");
    assert!(task["metadata"].get("runningJobs").is_none());

    let task = relay.send(after(&task, &job("sleep 60"))).await;
    assert_eq!((state(&task), items(&task["metadata"]["runningJobs"]).len()), ("COMPLETED", 1));
    // The turn that this job opens later belongs to no task.
    let running = relay.stream(after(&task, "@stream 20 50")).await.answering().await;
    let request =
        json!({"sessionId": task["contextId"], "jobId": task["metadata"]["runningJobs"][0]});
    relay.settled(&running).await;
    Dsh::shared().call("job/kill", json!({"request": request})).await;
    assert!(answer(&relay.send(after(&task, "@count")).await).starts_with("prompts seen: 1"));
}

#[tokio::test]
#[ignore = "needs dsh's sandbox; scripts/test-all runs it"]
async fn a_cancel_kills_the_jobs() {
    let relay = Setup::attached().start();
    let task = relay.submit(message(&job("sleep 600"))).await;
    relay.when(&task, |task| answer(task).contains("started background job")).await;
    assert_stopped(&relay, &task).await;
    assert_eq!(
        Dsh::shared().events(text(&task["contextId"]), "job/settled").await[0]["status"],
        "killed"
    );
}

#[tokio::test]
async fn a_failed_task_leaves_no_child_running() {
    let relay = Setup::attached().start();
    let task = relay.submit(message(&subagent("@stream 100000 50"))).await;
    relay.when(&task, |task| answer(task).contains("started subagent")).await;
    assert_eq!(status_text(&relay.send(to(&task, "@fail 400")).await), "scripted 400");
    assert!(!Dsh::shared().is_busy(text(&task["contextId"])).await);
}

#[tokio::test]
async fn a_report_that_someone_elses_turn_takes_still_reaches_the_caller() {
    let relay = Setup::attached().start();
    let task = relay.submit(message(&subagent("@stream 30 50"))).await;
    relay.when(&task, |task| answer(task).contains("started subagent")).await;
    Dsh::shared().prompt(text(&task["contextId"]), "@stream 70 50").await;
    let answer = answer(&relay.settled(&task).await);
    assert!(answer.ends_with(&numbered(30)) && !answer.contains("w30"), "{answer}");
}

#[tokio::test]
async fn a_childs_presented_file_is_an_artifact() {
    let write = tool("write", json!({"file_path": "a.txt", "content": "alpha"}));
    let presenter = subagent(&tool("present", json!({"files": [{"path": "a.txt"}]})));
    let task = Setup::attached().start().send(message(&format!("{write}\n{presenter}"))).await;
    assert_eq!(task["artifacts"][1]["parts"][0]["raw"], "YWxwaGE=");
}

#[tokio::test]
#[ignore = "needs dsh's sandbox; scripts/test-all runs it"]
async fn children_of_programs_and_of_background_workflows_are_the_tasks_too() {
    let code = r#"await tools.subagent({description: "H", prompt: "@stream 20 50"}); return "ok""#;
    let program = tool("run_code", json!({"code": code, "description": "Delegate"}));
    let task = Setup::attached().set("agent.preset", "ptc").start().send(message(&program)).await;
    assert!(answer(&task).ends_with(&numbered(20)), "{}", answer(&task));

    let write = json!(tool("write", json!({"file_path": "a.txt", "content": "x"})));
    let script = format!(r#"await agent("@stream 10 50"); return await agent({write})"#);
    let meta = json!({"name": "w", "description": "d"});
    let workflow =
        tool("workflow", json!({"script": script, "meta": meta, "run_in_background": true}));
    let events = Setup::attached().start().stream(message(&workflow)).await.end().await;
    assert!(
        events.updates("tool-call").into_iter().any(|call| status_data(call)["name"] == "write")
    );
}
