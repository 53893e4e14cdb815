//! Two nodes and all that they share, with settings that make every background job run often.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use reqwest::Method;

use super::evidence::Usage;
use crate::cluster::node;
use crate::support::*;

pub const LINGER: Duration = Duration::from_secs(20);
pub const TASK_RETENTION: Duration = Duration::from_secs(20);
/// The tokens a day of the caller `dee`. The scripted model takes 127 for a call.
pub const BUDGET: u64 = 2000;

pub struct Stage {
    pub nodes: [Relay; 2],
    pub redis: Redis,
    pub postgres: Postgres,
    /// That of the sandboxes, and that of the default agent.
    pub models: [Model; 2],
    _bucket: MockGcs,
    _origin: tempfile::TempDir,
}

impl Stage {
    pub fn start() -> Self {
        let postgres = std::thread::spawn(Postgres::start);
        let (redis, bucket, origin) = (Redis::start(), MockGcs::start(), scratch());
        let (models, postgres) = ([Model::start(), Model::start()], postgres.join().unwrap());
        commit(origin.path(), &[("a.txt", "alpha\n")]);
        let settings = format!(
            r#"
            workers = {{ linger = "{LINGER:?}", recent_sessions = 2, replace_after_sessions = 8, max = 6 }}
            retention = {{ tasks = "{TASK_RETENTION:?}", workspaces = "6s" }}
            tasks.gcs.archive_workspace = true
            repos = [{{ name = "app", url = {:?}, agents = ["boxed"] }}]
            providers.plain = {{ api = "anthropic-messages", base_url = "{}", api_key_env = "DEEPSEEK_API_KEY", models = [{{ id = "plain" }}] }}
            agent = {{ provider = "plain", model = "plain" }}
            agents = [{{ id = "boxed", approvals = "allow" }}]
            auth.tokens = [
                {{ name = "ann", token = "ann-secret" }},
                {{ name = "bob", token = "bob-secret" }},
                {{ name = "cyd", token = "cyd-secret" }},
                {{ name = "dee", token = "dee-secret", budget.tokens_per_day = {BUDGET} }},
                {{ name = "admin", token = "admin-secret", role = "admin" }},
            ]"#,
            origin.path(),
            models[1].url,
        );
        let nodes = [(); 2].map(|()| {
            let setup = bucket.serve(models[0].serve(Setup::launching())).config(&settings);
            let temporary = setup.folder().join("tmp");
            std::fs::create_dir(&temporary).unwrap();
            let setup = setup.env("TMPDIR", temporary.to_str().unwrap());
            node(&redis, setup.set("mirror.url", &postgres.url()))
        });
        Self { nodes, redis, postgres, models, _bucket: bucket, _origin: origin }
    }

    pub fn data_dirs(&self) -> [PathBuf; 2] {
        self.nodes.each_ref().map(|node| node.folder().join("data"))
    }

    pub fn logs(&self) -> String {
        self.nodes.iter().map(Relay::log).collect()
    }

    pub fn admins(&self) -> [A2a; 2] {
        self.nodes.each_ref().map(|node| node.caller("admin"))
    }

    pub fn has_replaced_a_worker(&self) -> bool {
        self.logs().contains("reason=sessions")
    }

    /// Once it has stood still for a while, so that no call is under way.
    pub async fn settled_usage(&self) -> Usage {
        let (started, mut last) = (Instant::now(), None);
        loop {
            let usage = Usage::read(self).await;
            if let Some(usage) = usage.clone().filter(|_| last == usage) {
                return usage;
            }
            assert!(started.elapsed() < PATIENCE, "the usage never settled: {usage:?}");
            last = usage;
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
    }
}

/// What the nodes that are up list at `/admin/set-aside`.
pub async fn list_set_aside(admins: &[A2a; 2]) -> String {
    let mut listed = String::new();
    for node in admins {
        if let Ok(response) = node.request(Method::GET, "/admin/set-aside").send().await {
            listed += &response.text().await.unwrap_or_default();
        }
    }
    listed
}

impl Drop for Stage {
    fn drop(&mut self) {
        self.nodes.iter_mut().for_each(Relay::kill);
        self.data_dirs().iter().for_each(|data| end_workers(data));
        // A failure can take many runs to repeat.
        for data in self.data_dirs().iter().filter(|_| std::thread::panicking()) {
            let kept = scratch().keep();
            if std::fs::rename(data, &kept).is_ok() {
                eprintln!("a node's data folder is kept in {}", kept.display());
            }
        }
    }
}
