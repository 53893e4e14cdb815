//! Push notifications.

use crate::support::*;

const CREATE: &str = "CreateTaskPushNotificationConfig";
const GET: &str = "GetTaskPushNotificationConfig";
const LIST: &str = "ListTaskPushNotificationConfigs";
const DELETE: &str = "DeleteTaskPushNotificationConfig";

fn pushing() -> Setup {
    Setup::attached().set("server.allow_private_urls", "true")
}

fn with_push(message: Value, config: Value) -> Value {
    json!({"message": message, "configuration": {"taskPushNotificationConfig": config}})
}

/// Each state, or the name of each artifact.
fn outline(letters: &[Letter]) -> Vec<&str> {
    letters
        .iter()
        .map(|Letter { body, .. }| {
            body.get("statusUpdate")
                .map_or_else(|| text(&body["artifactUpdate"]["artifact"]["name"]), state)
        })
        .collect()
}

#[tokio::test]
async fn states_and_finished_artifacts_arrive_in_order_with_the_credentials() {
    let (relay, inbox) = (pushing().start(), Inbox::start());
    let authentication = json!({"scheme": "Bearer", "credentials": "k"});
    let config =
        json!({"url": format!("{}/a", inbox.url), "token": "t", "authentication": authentication});
    let asking =
        relay.result("SendMessage", with_push(message(&colour_question()), config.clone())).await;
    let done = relay.result("SendMessage", with_push(to(&asking["task"], "red"), config)).await;

    let letters = inbox.until("/a", "COMPLETED").await;
    assert_eq!(
        outline(&letters),
        ["SUBMITTED", "WORKING", "INPUT_REQUIRED", "WORKING", "answer", "COMPLETED"]
    );
    assert_eq!(letters[4].body["artifactUpdate"]["artifact"], done["task"]["artifacts"][0]);
    assert_eq!(letters[5].body["statusUpdate"]["taskId"], done["task"]["id"]);
    for Letter { headers, .. } in &letters {
        let sent = ["authorization", "x-a2a-notification-token", "content-type"]
            .map(|name| text(&headers[name]));
        assert_eq!(sent, ["Bearer k", "t", "application/a2a+json"]);
    }

    let config = json!({"url": format!("{}/long", inbox.url)});
    relay.result("SendMessage", with_push(message("@stream 5000"), config)).await;
    assert_eq!(
        outline(&inbox.until("/long", "COMPLETED").await),
        ["SUBMITTED", "WORKING", "answer", "COMPLETED"]
    );
}

#[tokio::test]
async fn a_receiver_that_was_down_gets_the_end_after_a_restart_of_the_relay() {
    let (mut relay, port) = (pushing().start(), free_port());
    let config = |path| json!({"url": format!("http://127.0.0.1:{port}/{path}")});
    relay.result("SendMessage", with_push(message("hi"), config("ended"))).await;
    let waiting = relay
        .result("SendMessage", with_push(message(&colour_question()), config("waiting")))
        .await;
    relay.kill();
    relay.start_again();
    relay.send(to(&waiting["task"], "red")).await;

    let inbox = Inbox::on(port);
    assert_eq!(
        outline(&inbox.until("/ended", "COMPLETED").await),
        ["SUBMITTED", "WORKING", "answer", "COMPLETED"]
    );
    assert_eq!(inbox.until("/waiting", "COMPLETED").await.len(), 6);
}

#[tokio::test]
async fn a_bad_receiver_is_tried_again_and_delays_no_other() {
    let (relay, inbox) = (pushing().start(), Inbox::start());
    let task = relay.send(message(&colour_question())).await;
    for path in ["/hang", "/refuse/503/2", "/refuse/400/1", "/good"] {
        relay
            .result(CREATE, json!({"taskId": task["id"], "url": format!("{}{path}", inbox.url)}))
            .await;
    }
    relay.send(to(&task, "red")).await;
    let all = ["INPUT_REQUIRED", "WORKING", "answer", "COMPLETED"];
    for (path, expected) in
        [("/good", &all[..]), ("/refuse/503/2", &all), ("/refuse/400/1", &all[1..])]
    {
        assert_eq!(outline(&inbox.until(path, "COMPLETED").await), expected);
    }
    // The first attempt at the one that hangs has not even failed yet.
    assert_eq!(relay.metric("push_errors_total").await, 3.0);
}

#[tokio::test]
async fn configs_are_made_read_listed_and_deleted_by_the_tasks_owner_alone() {
    let (relay, inbox) = (pushing().with_tokens().start(), Inbox::start());
    let (ann, bob) = (relay.caller("ann"), relay.caller("bob"));
    let task = ann.send(message(&colour_question())).await;
    let config = |id: &str| json!({"id": id, "taskId": task["id"], "url": format!("{}/{id}", inbox.url), "token": "t"});
    let named = |id| json!({"taskId": task["id"], "id": id});
    for id in ["one", "two", "one"] {
        assert_eq!(ann.result(CREATE, config(id)).await, config(id));
    }
    assert_eq!(ann.result(GET, named("two")).await, config("two"));
    let first = ann.result(LIST, json!({"taskId": task["id"], "pageSize": 1})).await;
    let rest =
        ann.result(LIST, json!({"taskId": task["id"], "pageToken": first["nextPageToken"]})).await;
    assert_eq!(first["configs"], json!([config("one")]));
    assert_eq!(rest, json!({"configs": [config("two")], "nextPageToken": ""}));
    for method in [CREATE, GET, LIST, DELETE] {
        assert_eq!(bob.error(method, config("one")).await["code"], -32001, "{method}");
    }

    for _ in 0..2 {
        assert_eq!(ann.result(DELETE, named("one")).await, Value::Null);
    }
    assert_eq!(ann.error(GET, named("one")).await["code"], -32001);
    ann.cancel(&task).await;
    inbox.until("/two", "CANCELED").await;
    assert!(!outline(&inbox.taken("/one")).contains(&"CANCELED"));

    let mut mistaken = config("late");
    mistaken["url"] = inbox.url.clone().into();
    ann.result(CREATE, mistaken).await;
    inbox.until("/", "CANCELED").await;
    ann.result(CREATE, config("late")).await;
    assert_eq!(outline(&inbox.until("/late", "CANCELED").await), ["CANCELED"]);
    for n in 2..16 {
        ann.result(CREATE, config(&n.to_string())).await;
    }
    assert_contains(ann.error(CREATE, config("more")).await, "16 push configs");
}

#[tokio::test]
async fn in_0_3_a_notification_is_the_whole_task() {
    let (relay, inbox) = (pushing().start(), Inbox::start());
    let old = relay.version(None);
    let authentication = json!({"schemes": ["Basic"], "credentials": "k"});
    let config = |id| json!({"id": id, "url": format!("{}/{id}", inbox.url), "authentication": authentication});
    let params = json!({"message": v03_message("hi"), "configuration": {"pushNotificationConfig": config("a")}});
    let task = old.result("message/send", params).await;
    let letters = inbox.until("/a", r#""state":"completed""#).await;
    assert_eq!((letters.len(), &letters[2].body), (3, &task));
    assert_eq!(
        (text(&letters[2].headers["authorization"]), text(&letters[2].headers["content-type"])),
        ("Basic k", "application/json")
    );

    let call = async |verb, params| {
        old.result(&format!("tasks/pushNotificationConfig/{verb}"), params).await
    };
    let of_task = |id| json!({"taskId": task["id"], "pushNotificationConfig": config(id)});
    let named = json!({"id": task["id"], "pushNotificationConfigId": "b"});
    assert_eq!(call("set", of_task("b")).await, of_task("b"));
    assert_eq!(call("get", named.clone()).await, of_task("b"));
    assert_eq!(call("get", json!({"id": task["id"]})).await, of_task("a"));
    assert_eq!(call("delete", named).await, Value::Null);
    assert_eq!(call("list", json!({"id": task["id"]})).await, json!([of_task("a")]));
}

#[tokio::test]
async fn a_bad_or_private_target_is_refused_before_anything_runs() {
    let relay = Setup::attached().start();
    for (config, says) in [
        (json!({"url": "http://127.0.0.1:9/"}), "is private"),
        (json!({"url": "http://localhost:9/"}), "is private"),
        (json!({"url": "http://[::1]:9/"}), "is private"),
        (json!({"url": "file:///etc/passwd"}), "only http and https"),
        (json!({}), "url: is not valid"),
        (json!({"url": "http://127.0.0.1:9/", "token": "a\r\nb: c"}), "token: must be"),
        (
            json!({"url": "http://127.0.0.1:9/", "authentication": {"credentials": "k"}}),
            "scheme: must be",
        ),
    ] {
        let error = relay.error("SendMessage", with_push(message("hi"), config)).await;
        assert_eq!(error["code"], -32602);
        assert_contains(error, says);
    }
    assert_eq!(relay.listed(json!({})).await.1, 0);
}

#[tokio::test]
async fn a_notification_has_the_bytes_of_its_files() {
    let (relay, inbox, bytes) = (pushing().start(), Inbox::start(), noise(200_000));
    let first = relay.send(message("hi")).await;
    std::fs::write(relay.workspace(&first).join("out.bin"), &bytes).unwrap();
    let present = after(&first, &tool("present", json!({"files": [{"path": "out.bin"}]})));
    relay
        .result("SendMessage", with_push(present, json!({"url": format!("{}/a", inbox.url)})))
        .await;
    let letters = inbox.until("/a", "COMPLETED").await;
    let mut artifacts = letters.iter().map(|letter| &letter.body["artifactUpdate"]["artifact"]);
    let file = artifacts.find(|artifact| artifact["name"] == "out.bin").unwrap();
    assert!(file["parts"][0]["raw"] == file_part(&bytes)["raw"]);
}
