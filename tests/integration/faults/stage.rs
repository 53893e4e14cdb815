//! A relay with everything that it can depend on, all of it the run's own to break.

use crate::support::*;

pub struct Stage {
    pub relay: Relay,
    pub dsh: Dsh,
    pub dsh_link: Proxy,
    pub postgres: Postgres,
    pub redis: Redis,
    pub receiver: Receiver,
    pub receiver_link: Proxy,
    pub inbox: Inbox,
    pub inbox_link: Proxy,
}

impl Stage {
    pub fn start() -> Self {
        let postgres = std::thread::spawn(Postgres::start);
        let (dsh, redis) = (Dsh::start(), Redis::start());
        let (receiver, inbox) = (Receiver::start(), Inbox::start());
        let before = |url: &str| Proxy::to(url.rsplit(':').next().unwrap().parse().unwrap());
        let (receiver_link, inbox_link) = (before(&receiver.url), before(&inbox.url));
        let (dsh_link, postgres) = (Proxy::to(dsh.port), postgres.join().unwrap());
        let setup = Setup::bare()
            .set("dsh.url", &dsh.url_through(dsh_link.port))
            .set("mirror.url", &postgres.url())
            .set("server.allow_private_urls", "true")
            .set("limits.socket_buffer_bytes", "200000");
        let relay = receiver
            .as_langfuse_of(redis.as_store_of(setup))
            .env("LANGFUSE_BASE_URL", &format!("http://127.0.0.1:{}", receiver_link.port))
            .start();
        Self { relay, dsh, dsh_link, postgres, redis, receiver, receiver_link, inbox, inbox_link }
    }
}
