//! The pusher with a `relay.db`, and a receiver on loopback.

use std::sync::Mutex;

use actix_web::web::{self, Data};
use actix_web::{App, HttpResponse, HttpServer};
use serde_json::Value;

use super::*;
use crate::secret::Secret;
use crate::testing::{Stores, submitted, until};
use crate::time::Timestamp;

/// Takes notifications at `/ok`, and at `/flaky` all but the first. At `/dead` it takes none.
struct Receiver {
    url: String,
    /// Each attempt's path and state.
    attempts: Data<Mutex<Vec<(String, String)>>>,
}

impl Receiver {
    fn start() -> Self {
        let attempts = Data::new(Mutex::new(Vec::new()));
        let log = attempts.clone();
        let take = move |path: web::Path<String>, body: web::Json<Value>| {
            let mut log = log.lock().unwrap();
            let is_first = !log.iter().any(|(known, _)| *known == *path);
            let fails = *path == "dead" || (*path == "flaky" && is_first);
            log.push((
                path.into_inner(),
                body["statusUpdate"]["status"]["state"]
                    .as_str()
                    .unwrap()
                    .replace("TASK_STATE_", ""),
            ));
            std::future::ready(
                if fails { HttpResponse::BadGateway() } else { HttpResponse::Ok() }.finish(),
            )
        };
        let server =
            HttpServer::new(move || App::new().route("/{path}", web::post().to(take.clone())));
        let server = server.workers(1).disable_signals().bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", server.addrs()[0]);
        actix::spawn(server.run());
        Self { url, attempts }
    }

    fn config(&self, path: &str, task_id: &TaskId) -> PushConfig {
        PushConfig { url: Secret::new(format!("{}/{path}", self.url)), ..PushConfig::default() }
            .for_task(task_id)
    }

    async fn gets(&self, path: &str, expected: &[&str]) {
        let states = || -> Vec<_> {
            self.attempts
                .lock()
                .unwrap()
                .iter()
                .filter(|attempt| attempt.0 == path)
                .map(|attempt| attempt.1.clone())
                .collect()
        };
        until(path, async || states().len() >= expected.len()).await;
        assert_eq!(states(), expected);
    }
}

async fn start(stores: &mut Stores) -> Pusher {
    let (store, notifier) = (PushStore(stores.db.clone()), Notifier::new(true).unwrap());
    let tasks = (&stores.tasks, stores.saved.take().unwrap());
    Pusher::start(
        &stores.group,
        (store, stores.files.clone()),
        notifier,
        tasks,
        stores.metrics.clone(),
    )
    .await
    .unwrap()
}

#[actix::test]
async fn each_config_gets_every_state_in_order_whatever_the_others_do() {
    let (mut stores, receiver, task) = (Stores::open().await, Receiver::start(), submitted("t"));
    let pusher = start(&mut stores).await;
    for path in ["dead", "flaky", "ok"] {
        pusher.set(&receiver.config(path, &task.task.id), Version::V1).await.unwrap();
    }
    stores.save(&task).await;
    stores.save(&task.abandoned(Timestamp::now())).await;
    receiver.gets("ok", &["SUBMITTED", "FAILED"]).await;
    receiver.gets("flaky", &["SUBMITTED", "SUBMITTED", "FAILED"]).await;
}

#[actix::test]
async fn an_end_that_was_saved_and_never_queued_is_sent_at_the_next_start() {
    let (mut stores, receiver, task) = (Stores::open().await, Receiver::start(), submitted("t"));
    PushStore(stores.db.clone())
        .set(&receiver.config("ok", &task.task.id), Version::V1, 1)
        .await
        .unwrap();
    stores.save(&task.abandoned(Timestamp::now())).await;
    // The crash has lost the notice of that save.
    stores.saved.as_mut().unwrap().recv().await.unwrap();
    let _pusher = start(&mut stores).await;
    receiver.gets("ok", &["FAILED"]).await;
}
