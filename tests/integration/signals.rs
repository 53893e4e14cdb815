//! A service that goes down while the relay has nothing to send to it.

use crate::support::*;

#[tokio::test]
#[ignore = "needs PostgreSQL and Redis; scripts/test-all runs it"]
async fn an_outage_shows_while_the_relay_is_idle_and_so_does_its_end() {
    let (postgres, mut redis, receiver) = (Postgres::start(), Redis::start(), Receiver::start());
    let setup = redis.as_store_of(receiver.as_langfuse_of(Setup::without_dsh()));
    let relay = setup.set("mirror.url", &postgres.url()).start();
    let all_are = async |up: f64| {
        for name in [r#"sink_up{sink="mirror"}"#, r#"sink_up{sink="langfuse"}"#, "remote_store_up"]
        {
            let line = format!("dsh_relay_{name} {up}\n");
            eventually(&line, async || {
                relay.fetch("/metrics").await.text().await.unwrap().contains(&line)
            })
            .await;
        }
    };
    all_are(1.0).await;
    postgres.kill();
    redis.kill();
    receiver.state().fault = Some(503);
    all_are(0.0).await;
    let (code, findings) = relay.run(&["doctor"]);
    assert_eq!(code, 1);
    for (part, cause) in [("Mirror", "refused"), ("Exporter", "503"), ("Task store", "refused")] {
        eventually(&format!("{part} names the cause"), async || {
            let health = relay.health_of(part).await;
            health["isUp"] == false && health["lastError"].to_string().contains(cause)
        })
        .await;
        assert_contains(&findings, cause);
    }

    redis.start_again();
    eventually("it is ready", async || relay.fetch("/readyz").await.status() == 200).await;
    let said = relay.fetch("/readyz").await.text().await.unwrap();
    assert_eq!(said, "ready\nwarning: the mirror is down\nwarning: the trace export is down\n");
    postgres.start_again();
    receiver.state().fault = None;
    all_are(1.0).await;
    assert_eq!(relay.fetch("/readyz").await.text().await.unwrap(), "ready\n");
}
