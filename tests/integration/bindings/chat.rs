//! OpenAI's chat API.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::StreamExt;
use reqwest::Method;

use super::*;

/// The status, and the error.
async fn refusal(chat: &Chat) -> (u16, Value) {
    let response = chat.post().await;
    (response.status().as_u16(), response.json::<Value>().await.unwrap()["error"].take())
}

#[tokio::test]
async fn an_answer_has_its_usage_reasoning_and_finish_reason_streamed_or_not() {
    let relay = Setup::attached().start();
    for is_streamed in [false, true] {
        let mut chat = Chat::new(&relay, is_streamed);
        assert_eq!(chat.say("@stream 30 2").await, numbered(30));
        assert_eq!(chat.say("@think").await, "thought done");
        let (choice, usage) = (&chat.last["choices"][0], &chat.last["usage"]);
        assert_eq!(choice["message"]["reasoning_content"], "pondering deeply");
        assert_eq!([&choice["message"]["role"], &choice["finish_reason"]], ["assistant", "stop"]);
        let counts = ["prompt_tokens", "completion_tokens", "total_tokens"].map(|key| &usage[key]);
        assert_eq!(counts, [120, 7, 127]);
        assert_eq!(chat.say("@maxtokens").await, "cut off");
        assert_eq!(chat.last["choices"][0]["finish_reason"], "length");

        let (context, retried) = (chat.context(), chat.say("@flaky").await);
        assert!(retried.ends_with("second try"), "{retried}");
        assert!(is_streamed || retried == "second try", "{retried}");
        let image = STANDARD.encode(include_bytes!("../../fixtures/images/dot.png"));
        let image = json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{image}")}});
        assert_eq!(
            chat.say(json!([{"type": "text", "text": "@images"}, image])).await,
            "images: 1"
        );
        assert_eq!((chat.say("@images").await, chat.context()), ("images: 0".into(), context));
    }
}

#[tokio::test]
async fn a_chat_goes_on_in_its_context_and_an_unknown_or_edited_one_gets_its_history_as_text() {
    let mut relay = Setup::attached().with_tokens().start();
    let mut chat = Chat::new(&relay.caller("ann"), false);
    chat.add("system", "Be brief.").say("one").await;
    let (context, earlier) = (chat.context(), chat.clone());
    relay.kill();
    relay.start_again();

    // Clients trim what they keep, and may send text as parts.
    chat.client = relay.caller("ann");
    let kept = format!(" {}\r\n", text(&chat.messages[2]["content"]).replace('\n', "\r\n"));
    chat.messages[2]["content"] = json!([{"type": "text", "text": kept}]);
    let mut bobs = Chat { client: relay.caller("bob"), ..chat.clone() };
    assert_ne!((bobs.say("two").await, bobs.context()).1, context);
    assert_eq!((chat.say("two").await, chat.context()), ("echo: two".into(), context.clone()));

    let mut edited = chat.clone();
    edited.messages[1]["content"] = "uno".into();
    let answer = edited.say("three").await;
    for part in ["<system>\nBe brief.\n</system>", "<user>\nuno\n</user>", "<assistant>\necho: two"]
    {
        assert_contains(&answer, part);
    }
    // The context has gone on since, so this is another branch of the chat.
    let mut branch = Chat { client: relay.caller("ann"), ..earlier };
    assert_contains(branch.say("deux").await, "<user>\none\n</user>");
    assert!(![edited.context(), branch.context()].contains(&context));
    assert_eq!((chat.say("three").await, chat.context()), ("echo: three".into(), context));
}

#[tokio::test]
async fn chats_that_begin_alike_never_share_a_context() {
    let relay = Setup::attached().start();
    let [mut a, mut b] = [false, true].map(|is_streamed| Chat::new(&relay, is_streamed));
    for count in 1..=3 {
        let (of_a, of_b) = tokio::join!(a.say("@count"), b.say("@count"));
        assert_eq!(
            [of_a, of_b],
            [format!("prompts seen: {count}"), format!("prompts seen: {count}")]
        );
        assert_ne!(a.context(), b.context());
    }
}

#[tokio::test]
async fn the_next_message_answers_a_request_and_an_unclear_one_allows_nothing() {
    let relay = Setup::attached().start();
    for is_streamed in [false, true] {
        let (mut chat, path) = (Chat::new(&relay, is_streamed), relay.outside(&unique()));
        let asked = chat.say(guarded_write(&path)).await;
        assert!(asked.starts_with("The agent asks to run write"), "{asked}");
        let (context, unclear) = (chat.context(), chat.say("What would that allow?").await);
        assert!(unclear.contains("still waiting") && unclear.ends_with(&asked), "{unclear}");
        assert!(!path.exists());
        assert!(chat.say("Allow").await.starts_with("tool said: ") && path.exists());

        assert_contains(chat.say(colour_question()).await, "Which colour?");
        assert_contains(chat.say("blue").await, r#""selected":["blue"]"#);

        chat.say(guarded_write(&relay.outside("late"))).await;
        relay.send(to(&json!({"id": chat.last["dsh"]["taskId"]}), "reject")).await;
        assert_contains(chat.say("allow").await, "your reply was not used");
        assert_eq!((relay.outside("late").exists(), chat.context()), (false, context));
    }
}

#[tokio::test]
async fn a_hang_up_cancels_the_task_and_the_chat_keeps_its_context() {
    let relay = Setup::attached().start();
    let mut whole = Chat::new(&relay, false);
    tokio::select! {
        _ = whole.say("@stream 100000 20") => panic!("it has ended"),
        _ = only_task(&relay, "WORKING") => {}
    }
    only_task(&relay, "CANCELED").await;

    let mut chat = Chat::new(&relay, true);
    chat.say("@count").await;
    let context = chat.context();
    let chunks = json_events(chat.add("user", "@stream 100000 20").post().await).take(4);
    let piece = |chunk: Value| text(&chunk["choices"][0]["delta"]["content"]).to_owned();
    let shown: String = chunks.map(piece).collect().await;
    let canceled = json!({"contextId": context, "status": "TASK_STATE_CANCELED"});
    eventually("it is canceled", async || relay.listed(canceled.clone()).await.1 == 1).await;
    assert_eq!(chat.add("assistant", shown).say("@count").await, "prompts seen: 2");
    assert_eq!(chat.context(), context);
}

#[tokio::test]
async fn a_request_that_is_repeated_after_a_crash_gets_the_answer_of_its_first_try() {
    let mut relay = Setup::attached().start();
    let mut chat = Chat::new(&relay, true);
    chat.say("hi").await;
    let context = chat.context();
    let mut chunks = json_events(chat.add("user", "@stream 60 20").post().await);
    chunks.next().await;
    relay.kill();
    relay.start_again();
    chat.client = A2a::clone(&relay);
    assert_eq!((chat.complete().await, chat.context()), (numbered(60), context.clone()));
    assert_eq!(relay.listed(json!({})).await.1, 2);

    // A copy of the chat that joins a turn under way does not come to share its context.
    let mut copy = chat.add("user", "@stream 60 20").clone();
    let working = json!({"status": "TASK_STATE_WORKING"});
    let late = async {
        eventually("it runs", async || relay.listed(working.clone()).await.1 == 1).await;
        copy.complete().await
    };
    tokio::join!(chat.complete(), late);
    tokio::join!(chat.say("one"), copy.say("two"));
    assert_ne!(chat.context(), copy.context());
    assert!([chat.context(), copy.context()].contains(&context));
}

#[tokio::test]
async fn a_task_that_fails_is_an_error_that_no_client_retries_unasked() {
    let relay = Setup::attached().start();
    let mut chat = Chat::new(&relay, false);
    chat.say("@count").await;
    let response = chat.add("user", "@fail 400").post().await;
    assert_eq!(response.status(), 502);
    assert_eq!(response.headers()["x-should-retry"], "false");
    assert_contains(&response.json::<Value>().await.unwrap()["error"]["message"], "scripted 400");

    chat.options["stream"] = true.into();
    let chunks: Vec<_> = json_events(chat.post().await).collect().await;
    assert_contains(&chunks[chunks.len() - 2]["error"]["message"], "scripted 400");
    assert_eq!(chat.say("@count").await, "prompts seen: 2");
}

#[tokio::test]
async fn what_would_give_a_wrong_result_is_refused_and_the_rest_is_ignored() {
    let relay = Setup::attached().start();
    let with = |key: &str, value: Value| {
        let mut chat = Chat::new(&relay, false);
        chat.add("user", "hi").options[key] = value;
        chat
    };
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    for (key, value) in [
        ("tools", tools),
        ("n", json!(2)),
        ("response_format", json!({"type": "json_schema", "json_schema": {}})),
        ("stop", json!(["\n"])),
        ("stream", json!("yes")),
    ] {
        let (status, error) = refusal(&with(key, value)).await;
        assert_eq!((status, text(&error["param"])), (400, key));
        assert_eq!(error["type"], "invalid_request_error");
    }
    let audio = json!([{"type": "input_audio", "input_audio": {}}]);
    let broken = json!([{"type": "image_url", "image_url": {"url": "data:image/png;base64,!"}}]);
    for (role, content, cause) in [
        ("assistant", json!("a"), "a message of the user"),
        ("user", audio, "input_audio"),
        ("user", broken, "not base64"),
        ("user", json!([{"type": "image_url", "image_url": {"url": relay.url}}]), "allow_private"),
        ("narrator", json!("a"), "narrator"),
    ] {
        let (status, error) = refusal(with("n", json!(1)).add(role, content)).await;
        assert_eq!(status, 400, "{error}");
        assert_contains(&error["message"], cause);
    }
    assert_eq!(relay.listed(json!({})).await.1, 0);

    let mut chat = with("tools", json!([]));
    for (key, value) in
        [("temperature", json!(0.2)), ("max_tokens", json!(1)), ("stop", Value::Null)]
    {
        chat.options[key] = value;
    }
    assert_eq!(chat.complete().await, "echo: hi");
}

#[tokio::test]
async fn a_caller_has_its_agents_as_models_and_its_budget_as_quota() {
    let tokens = "[{name = 'ann', token = 'ann-secret', agents = ['default'], budget.tokens_per_day = 1}, \
                  {name = 'bob', token = 'bob-secret'}]";
    let relay = Setup::launching().with_second_agent().set("auth.tokens", tokens).start();
    for (name, expected) in [("ann", &["default"][..]), ("bob", &["default", "second"])] {
        let list: Value = relay.caller(name).fetch("/v1/models").await.json().await.unwrap();
        assert_eq!(Vec::from_iter(items(&list["data"]).iter().map(|it| text(&it["id"]))), expected);
    }
    let mut chat = Chat::new(&relay.caller("ann"), true);
    chat.add("user", "hi");
    for (model, status, code) in
        [("gpt", 404, json!("model_not_found")), ("second", 403, Value::Null)]
    {
        chat.options["model"] = model.into();
        let (found, error) = refusal(&chat).await;
        assert_eq!((found, &error["code"]), (status, &code));
    }
    let response = relay.request(Method::GET, "/v1/models").send().await.unwrap();
    assert!(response.headers().contains_key("www-authenticate"));
    assert_eq!(response.json::<Value>().await.unwrap()["error"]["code"], "invalid_api_key");

    chat.options["model"] = "default".into();
    chat.options["stream"] = false.into();
    let mut error = Value::Null;
    eventually("the budget is spent", async || {
        error = refusal(&chat).await.1;
        error.is_object()
    })
    .await;
    assert_eq!([&error["type"], &error["code"]], ["insufficient_quota"; 2]);
}
