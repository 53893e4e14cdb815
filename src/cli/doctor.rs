//! `dsh-relay doctor`: checks what the relay depends on, and says how to mend what fails.

use std::process::{Command, ExitCode};
use std::time::Duration;

use crate::actors::{exporter, worker};
use crate::config::{Cluster, Config, Frozen, StoreKind};
use crate::domain::trace::Destination;
use crate::dsh::install::{self, InstallError};
use crate::dsh::process::{Launch, Process};
use crate::dsh::sign_in::{Endpoint, sign_in};
use crate::dsh::{Client, SUPPORTED_VERSION};
use crate::secret::Secret;
use crate::stores::gcs::Bucket;
use crate::stores::redis::{Claims, Redis};
use crate::stores::{MirrorDb, Target};

const SERVICE_TIMEOUT: Duration = Duration::from_secs(15);

/// What was found, or what is wrong.
type Finding = Result<String, String>;

#[derive(Default)]
struct Report {
    failed: bool,
}

impl Report {
    fn add(&mut self, subject: &str, finding: Finding) {
        self.failed |= finding.is_err();
        match finding {
            Ok(text) => println!("ok    {subject}: {text}"),
            Err(text) => println!("FAIL  {subject}: {text}"),
        }
    }
}

pub async fn run(config: &Config) -> ExitCode {
    let mut report = Report::default();
    let (frozen, reloadable) = config.clone().split();
    let folder =
        crate::app::startup::create_data_dir(&config.data_dir).map_err(|error| error.to_string());
    report.add("data folder", folder.map(|()| config.data_dir.display().to_string()));
    if config.dsh.enabled {
        check_dsh(&frozen, &mut report).await;
        report.add("sandbox", sandbox());
    }
    check_stores(config, &mut report).await;
    if config.mirror.enabled {
        report.add("mirror", in_time(mirror(config)).await);
    }
    for destination in
        Destination::ALL.into_iter().filter(|destination| destination.is_enabled(&reloadable))
    {
        let checking = async {
            exporter::check(destination, &reloadable).await.map_err(|error| error.to_string())
        };
        report.add(
            destination.name(),
            in_time(async { checking.await.map(|()| "it takes exports".into()) }).await,
        );
    }
    if report.failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

async fn in_time(check: impl Future<Output = Finding>) -> Finding {
    let finding = tokio::time::timeout(SERVICE_TIMEOUT, check).await;
    finding
        .unwrap_or_else(|_| Err(format!("no answer within {SERVICE_TIMEOUT:?}; check its address")))
}

async fn check_dsh(config: &Frozen, report: &mut Report) {
    let mut launched = None;
    let connecting = async {
        let mut endpoint = Endpoint::attached(config);
        if endpoint.url.is_empty() {
            let settings = crate::config::Dsh { install: false, ..config.dsh.clone() };
            let program = match install::locate(&settings, &config.data_dir.join("runtime")) {
                Err(InstallError::Disabled) if config.dsh.install => return Ok(None),
                located => located?,
            };
            let process = launched.insert(Process::spawn(&Launch::new(program, config))?);
            endpoint = Endpoint { url: process.url().await?, cookie_file: None };
        }
        Ok::<_, Box<dyn std::error::Error>>(Some(sign_in(&endpoint).await?))
    };
    match connecting.await {
        Ok(Some(client)) => {
            report.add("dsh", Ok(format!("speaks the protocol of {SUPPORTED_VERSION}")));
            let agent = worker::check_agent(&config.into(), &client).await;
            report.add(
                "agent",
                agent.map(|_| "dsh has its preset and model".into()).map_err(|e| e.to_string()),
            );
            report.add("model key", model_key(&client).await);
        }
        Ok(None) => {
            let python = install::check_python().map_err(|error| error.to_string());
            report.add(
                "dsh",
                python.map(|()| "not installed yet; the first start installs it".into()),
            );
            report.add("model key", key_finding(std::env::var_os("DEEPSEEK_API_KEY").is_some()));
        }
        Err(error) => report.add("dsh", Err(error.to_string())),
    }
    if let Some(process) = launched {
        process.stop().await;
    }
}

async fn check_stores(config: &Config, report: &mut Report) {
    let Config { tasks, cluster, .. } = config;
    if tasks.store == StoreKind::Redis {
        report.add("task store", in_time(redis(&tasks.redis.url, "tasks.redis.url")).await);
    }
    if tasks.store == StoreKind::Gcs || tasks.gcs.archive_workspace {
        let checking = async { Bucket::new(&tasks.gcs)?.check().await };
        let found = async { checking.await.map(|()| "it can be reached".into()).map_err(|e| e.0) };
        report.add("bucket", in_time(found).await);
    }
    if cluster.is_on() {
        report.add("cluster", in_time(redis(&cluster.redis_url, "cluster.redis_url")).await);
        report.add("other nodes", in_time(nodes(cluster)).await);
    }
}

async fn redis(url: &Secret, key: &str) -> Finding {
    let checked = async { Redis::new(url.expose())?.check().await }.await;
    checked.map_err(|error| format!("{}; check {key} and the server", error.0))?;
    Ok("Redis answers, and runs scripts".into())
}

async fn nodes(cluster: &Cluster) -> Finding {
    let nodes = async { Claims::new(cluster)?.nodes().await }.await.map_err(|error| error.0)?;
    let http = crate::services::peers::Peers::client().map_err(|error| error.to_string())?;
    let mut count = 0;
    for (id, node) in
        nodes.iter().filter(|(_, node)| !node.released && node.url != cluster.advertise_url)
    {
        let url = &node.url;
        http.get(format!("{url}/healthz")).send().await.map_err(|_| {
            format!(
                "{id} does not answer at {url}; start it, mend its advertise_url, or release it"
            )
        })?;
        count += 1;
    }
    Ok(format!("{count} can be reached"))
}

async fn model_key(client: &Client) -> Finding {
    key_finding(client.has_credential("DEEPSEEK_API_KEY").await.map_err(|error| error.to_string())?)
}

fn key_finding(is_set: bool) -> Finding {
    match is_set {
        true => Ok("DEEPSEEK_API_KEY is set (it was not tried on the model)".into()),
        false => Err("dsh has none; set DEEPSEEK_API_KEY where dsh is started".into()),
    }
}

/// Looks at this machine, which an attached dsh shares, since it has the same files.
fn sandbox() -> Finding {
    if cfg!(target_os = "macos") {
        return Ok("macOS has its own".into());
    }
    let tried = Command::new("bwrap").args(["--ro-bind", "/", "/", "true"]).output();
    let modules = std::fs::read_to_string("/sys/kernel/security/lsm").unwrap_or_default();
    match tried {
        Ok(output) if output.status.success() => Ok("bubblewrap works".into()),
        _ if modules.contains("landlock") => Ok("the kernel has Landlock".into()),
        Ok(output) => Err(format!(
            "bubblewrap fails, so bash will: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        )),
        Err(_) => {
            Err("dsh's bash tool needs bubblewrap or Landlock; `apt install bubblewrap`".into())
        }
    }
}

async fn mirror(config: &Config) -> Finding {
    let target = Target::parse(config.mirror.url.expose(), &config.data_dir)?;
    let connected = MirrorDb::connect(&target).await;
    let mut db = connected.map_err(|error| format!("{error}; check mirror.url and the server"))?;
    Ok(match db.missing_tables().await.map_err(|error| error.to_string())?.as_slice() {
        [] => "connected, and the tables fit".to_owned(),
        missing => format!("connected; the relay will create {}", missing.join(", ")),
    })
}
