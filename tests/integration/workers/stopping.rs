//! `/admin/workers`

use reqwest::Method;

use super::stops;
use crate::support::*;

async fn workers(admin: &A2a) -> Vec<Value> {
    items(&admin.fetch("/admin/workers").await.json::<Value>().await.unwrap()["workers"]).to_vec()
}

async fn stop(admin: &A2a, worker: &Value) -> u16 {
    let path = format!("/admin/workers/{}/stop", text(&worker["id"]));
    admin.request(Method::POST, &path).send().await.unwrap().status().as_u16()
}

#[tokio::test]
async fn a_stopped_workers_task_fails_and_its_context_goes_on() {
    let relay = Setup::launching().with_tokens().start();
    let (ann, admin) = (relay.caller("ann"), relay.caller("admin"));
    let first = ann.send(message("@count")).await;
    let waiting = ann.send(message(&colour_question())).await;
    let running = ann.stream(after(&first, "@stream 100000 50")).await.answering().await;
    let (pid, worker) = (relay.dsh_pid(), workers(&admin).await.remove(0));
    assert_eq!(
        json!([worker["agent"], worker["caller"], worker["sandboxed"]]),
        json!(["default", null, false])
    );

    assert_eq!(stop(&admin, &worker).await, 202);
    assert_eq!(state(&ann.settled(&running).await), "FAILED");
    ann.when(&waiting, |task| state(task) == "FAILED").await;
    assert_eq!(answer(&ann.send(after(&first, "@count")).await), "prompts seen: 2");
    assert_eq!((is_alive(pid), stops(&relay, "default", "admin")), (false, 1));
    assert_eq!(stop(&admin, &worker).await, 404);
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn any_node_lists_and_stops_the_workers_of_all_and_shows_any_sessions_files() {
    let redis = Redis::start();
    let [a, b] = [(); 2].map(|()| crate::cluster::node(&redis, Setup::launching().with_tokens()));
    let task = a
        .caller("ann")
        .send(message(&tool("write", json!({"file_path": "a.txt", "content": "alpha"}))))
        .await;
    let admin = b.caller("admin");
    let file =
        format!("/console/api/workspace/file?sessionId={}&path=a.txt", text(&task["contextId"]));
    assert_eq!(admin.fetch(&file).await.text().await.unwrap(), "alpha");
    assert_eq!(b.caller("bob").fetch(&file).await.status(), 404);

    eventually("both are listed", async || workers(&admin).await.len() == 2).await;
    let [own, other] = &workers(&admin).await[..] else { panic!() };
    assert_ne!(own["node"], other["node"]);
    assert_eq!(stop(&admin, other).await, 202);
    eventually("it has stopped", async || stops(&a, "default", "admin") == 1).await;
    assert_eq!(stops(&b, "default", "admin"), 0);
}
