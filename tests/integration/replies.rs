//! Replies without a `taskId`, and callers who cannot reply at all.

use crate::cli::run;
use crate::support::*;

fn in_context_of(task: &Value, mut message: Value) -> Value {
    message["contextId"] = task["contextId"].clone();
    message
}

#[tokio::test]
async fn at_an_agents_url_the_next_message_of_the_context_is_the_reply() {
    let relay = Setup::attached().start();
    let agent = relay.agent("default");
    let asking = agent.send(message(&colour_question())).await;
    let reply = after(&asking, "something greenish");
    let done = agent.send(reply.clone()).await;
    assert_eq!((&done["id"], state(&done)), (&asking["id"], "COMPLETED"));
    assert_contains(answer(&done), "something greenish");
    assert_eq!(agent.send(reply).await, done);
    let late = with_parts(
        json!([{"data": {"requestId": status_data(&asking)["requestId"], "answers": []}}]),
    );
    let refusal = agent.refused(in_context_of(&asking, late)).await;
    assert_contains(&refusal["message"], "no request is waiting");

    for (word, is_written) in [("n", false), ("Y", true)] {
        let path = relay.outside("guarded");
        let asking = agent.send(after(&done, &guarded_write(&path))).await;
        assert_contains(
            &agent.refused(after(&asking, "maybe")).await["message"],
            "an approval is waiting",
        );
        assert_eq!(agent.send(after(&asking, word)).await["id"], asking["id"]);
        assert_eq!(path.exists(), is_written);
    }
}

#[tokio::test]
async fn at_the_base_path_it_is_the_reply_only_if_that_is_unmistakable() {
    let relay = Setup::attached().start();
    let referring = |task: &Value| {
        let mut message = message("something greenish");
        message["referenceTaskIds"] = json!([task["id"]]);
        message
    };
    let with_data = |task: &Value| {
        let answers = json!([{"id": "colour", "selected": ["red"]}]);
        with_parts(
            json!([{"data": {"requestId": status_data(task)["requestId"], "answers": answers}}]),
        )
    };
    let (question, approval) = (colour_question(), guarded_write(&relay.outside("guarded")));
    type Reply = fn(&Value) -> Value;
    let cases: [(&str, Reply); 4] = [
        (&question, referring),
        (&question, with_data),
        (&question, |_| message("Blue")),
        (&approval, |_| message("allow")),
    ];
    for (prompt, reply) in cases {
        let asking = relay.send(message(prompt)).await;
        let done = relay.submit(in_context_of(&asking, reply(&asking))).await;
        assert_eq!((&done["id"], state(&relay.settled(&done).await)), (&asking["id"], "COMPLETED"));
    }

    let asking = relay.send(message(&question)).await;
    let queued = relay.submit(after(&asking, "something else")).await;
    assert_eq!(state(&queued), "SUBMITTED");
    assert_contains(status_text(&relay.get(&queued).await), text(&asking["id"]));
    let in_context = ["more", "--context", text(&asking["contextId"]), "--timeout", "3s"];
    assert_contains(run(relay.command("send").args(in_context), "").2, text(&asking["id"]));
    relay.send(to(&asking, "red")).await;
    let done = relay.settled(&queued).await;
    assert_eq!((answer(&done), status_text(&done)), ("echo: something else".into(), String::new()));
}

#[tokio::test]
async fn an_unattended_task_never_waits() {
    let unattended = |prompt: &str| with_options(message(prompt), json!({"unattended": true}));
    let relay = Setup::attached().start();
    let path = relay.outside("guarded");
    let both = format!("{}\n{}", guarded_write(&path), colour_question());
    let done = relay.send(unattended(&both)).await;
    assert_eq!((state(&done), path.exists()), ("COMPLETED", false));
    assert_contains(answer(&done), "nobody will answer");
    assert_eq!(state(&relay.send(after(&done, &colour_question())).await), "INPUT_REQUIRED");

    // A message cannot undo the agent's setting.
    let allowing =
        Setup::attached().set("agent.unattended", "true").set("agent.approvals", "allow").start();
    let path = allowing.outside("guarded");
    let both = format!("{}\n{}", guarded_write(&path), colour_question());
    let done = allowing.send(with_options(message(&both), json!({"unattended": false}))).await;
    assert_eq!((state(&done), path.exists()), ("COMPLETED", true));
}
