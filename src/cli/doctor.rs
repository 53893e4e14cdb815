//! `dsh-relay doctor`: checks what the relay depends on, and says how to mend what fails.

use std::process::{Command, ExitCode};
use std::time::Duration;

use indicatif::HumanBytes;

use crate::actors::journal::AppendError;
use crate::actors::repos;
use crate::actors::{exporter, worker};
use crate::app::startup::shared_shell_warning;
use crate::config::{Agent, Cluster, Config, Frozen, Reloadable, StoreKind, Workers};
use crate::domain::agent::AgentProfile;
use crate::domain::context::Namespace;
use crate::domain::trace::Destination;
use crate::dsh::install::{self, InstallError};
use crate::dsh::launch::{Confinement, Launch};
use crate::dsh::process::{LaunchError, Process};
use crate::dsh::sign_in::{Endpoint, sign_in};
use crate::dsh::{Client, DshError, SUPPORTED_VERSION, agent_patch, lean};
use crate::git::Git;
use crate::ids::CallerId;
use crate::sandbox::SandboxError;
use crate::sandbox::folder::CallerFolder;
use crate::sandbox::proxy::{Account, Proxies};
use crate::services::oidc::Issuer;
use crate::stores::disk::Disk;
use crate::stores::gcs::Bucket;
use crate::stores::redis::{Claims, RedisTasks, check_cluster};
use crate::stores::workers::{WorkerFolders, WorkerRecord};
use crate::stores::{JournalStore, MirrorDb, RelayDb, StoreError, Target};
use crate::time::Timestamp;

const SERVICE_TIMEOUT: Duration = Duration::from_secs(15);
/// dsh notices a patch for an entry that it lacks only after it has begun to serve.
const LATE_PROBLEMS: Duration = Duration::from_secs(2);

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
    if let Ok(disk) = Disk::of(&config.data_dir) {
        report
            .add("disk", if disk.is_full() { Err(disk.to_string()) } else { Ok(disk.to_string()) });
    }
    if let Some(finding) = journal(config, &reloadable).await {
        report.add("journal", finding);
    }
    if config.dsh.enabled {
        for agent in frozen.all_agents() {
            check_agent(agent, &frozen, &mut report).await;
        }
        report.add("sandbox", sandbox());
        shared_shell_warning(config).inspect(|warning| println!("warn  callers: {warning}"));
        check_repos(config, &mut report).await;
        show_workers(&frozen, &mut report);
    }
    if config.auth.oidc.is_on() {
        report.add("OIDC issuer", issuer(config).await);
    }
    for token in config
        .auth
        .tokens
        .iter()
        .filter(|token| token.expires.is_some_and(|time| time <= Timestamp::now()))
    {
        println!("warn  callers: a token of {:?} has expired", token.name);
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
            in_time(async {
                checking
                    .await
                    .map(|()| format!("{} takes exports", destination.origin(&reloadable)))
            })
            .await,
        );
    }
    if report.failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

/// `None` until a relay of this version has made it.
async fn journal(config: &Config, settings: &Reloadable) -> Option<Finding> {
    let db = RelayDb::open_to_read(&config.data_dir.join("relay.db")).await.ok()?;
    let measuring = async {
        let store = JournalStore::open(db.clone()).await?;
        let bytes = store.measure().await?.bytes;
        store.why_full(bytes, settings).await.map(|cause| (bytes, cause))
    };
    let measured = measuring.await;
    db.close().await;
    let (bytes, cause) = measured.ok()?;
    let size = format!(
        "{} of {}",
        HumanBytes(bytes.cast_unsigned()),
        HumanBytes(settings.journal.max_bytes)
    );
    Some(cause.map_or(Ok(size.clone()), |cause| {
        Err(format!("{size}, so it takes no events: {}", AppendError::Full(cause)))
    }))
}

async fn check_repos(config: &Config, report: &mut Report) {
    let git = match Git::find().await {
        Ok(git) => git,
        Err(error) if config.repos.is_empty() => {
            return println!("warn  git: {error}, or no task can have a repository");
        }
        Err(error) => return report.add("git", Err(error.to_string())),
    };
    report.add("git", Ok(git.version.clone()));
    for repo in &config.repos {
        let checking = async { repos::check(&git, repo).await.map_err(|error| error.to_string()) };
        let finding = in_time(async { checking.await.map(|()| "it can be read".into()) }).await;
        report.add(&format!("repository {}", repo.name), finding);
    }
}

async fn issuer(config: &Config) -> Finding {
    let issuer = Issuer::new(&config.data_dir);
    match issuer.read(&config.auth.oidc).await.map_err(|error| error.to_string())?.keys.len() {
        0 => Err("it publishes no RSA, ECDSA or Ed25519 key".to_owned()),
        count => Ok(format!("it publishes {count} key(s)")),
    }
}

async fn in_time(check: impl Future<Output = Finding>) -> Finding {
    let finding = tokio::time::timeout(SERVICE_TIMEOUT, check).await;
    finding
        .unwrap_or_else(|_| Err(format!("no answer within {SERVICE_TIMEOUT:?}; check its address")))
}

async fn check_agent(agent: &Agent, config: &Frozen, report: &mut Report) {
    let mut add = |subject: &str, finding| match agent.id.name() {
        Some(id) => report.add(&format!("{subject} ({id})"), finding),
        None => report.add(subject, finding),
    };
    let mut launched = None;
    let connecting = async {
        let mut endpoint = Endpoint::attached(config);
        if endpoint.url.is_empty() || !agent.id.is_default() {
            let settings = crate::config::Dsh { install: false, ..config.dsh.clone() };
            let program = match install::locate(&settings, &config.data_dir.join("runtime")) {
                Err(InstallError::Disabled) if config.dsh.install => return Ok(None),
                located => located?,
            };
            let folder = tempfile::tempdir_in(&config.data_dir)?;
            let mut launch = Launch::new(program, agent, config, Vec::new())?;
            if agent.is_sandboxed() {
                launch.probe(config)?;
                launch = launch.in_folder(CallerFolder::new(folder.path(), &CallerId::Anonymous));
            }
            let mut process = Process::spawn(&launch, folder.path(), false).await?;
            let proxies = start_proxies(&launch, &mut process).await?;
            let (process, ..) = launched.insert((process, folder, proxies));
            endpoint = Endpoint::launched(process.url().await?, process);
        }
        Ok::<_, Box<dyn std::error::Error>>(Some(sign_in(&endpoint).await?))
    };
    match connecting.await {
        Ok(Some(client)) => {
            add("dsh", Ok(format!("speaks the protocol of {SUPPORTED_VERSION}")));
            if agent.is_sandboxed() {
                add("caller's sandbox", Ok("dsh runs inside one".into()));
            }
            let found = worker::check_agent(&AgentProfile::new(agent, config), &client).await;
            let provider = found.iter().flatten().next().map(|model| model.provider.clone());
            add(
                "agent",
                found.map(|_| "dsh has its preset and model".into()).map_err(|e| e.to_string()),
            );
            add(
                "model key",
                model_key(&client, provider, agent, config)
                    .await
                    .unwrap_or_else(|e| Err(e.to_string())),
            );
        }
        Ok(None) => {
            let python = install::check_python().map_err(|error| error.to_string());
            if agent.is_sandboxed() {
                let launch = Launch::new("/bin/sh".into(), agent, config, Vec::new());
                let probed =
                    launch.and_then(|launch| launch.probe(config)).map_err(|e| e.to_string());
                add("caller's sandbox", probed.map(|()| "one can be made".into()));
            }
            add("dsh", python.map(|()| "not installed yet; the first start installs it".into()));
            let variable = agent_patch::key_variable(&agent.provider, &config.providers);
            add(
                "model key",
                key_finding(variable.map(|name| (name, std::env::var_os(name).is_some()))),
            );
        }
        Err(error) if error.is::<SandboxError>() => add("caller's sandbox", Err(error.to_string())),
        Err(error) => add("dsh", Err(error.to_string())),
    }
    if let Some((mut process, _folder, _proxies)) = launched {
        for problem in process.problems(LATE_PROBLEMS).await {
            add("plugins", Err(problem.clone()));
        }
        process.stop().await;
    }
}

/// A sandboxed dsh reaches its remote MCP servers through them.
async fn start_proxies(
    launch: &Launch,
    process: &mut Process,
) -> Result<Option<Proxies>, LaunchError> {
    let Some(Confinement { sandbox, .. }) = &launch.sandbox else { return Ok(None) };
    let namespace = Namespace { agent: launch.agent.id.clone(), ..Namespace::default() };
    let account = Account { namespace, metrics: Default::default(), records: None, capture: None };
    let (thread, listeners) = (actix::Arbiter::current(), process.listeners().await?);
    Ok(Some(Proxies::start(&thread, listeners, (sandbox.clone(), account), Default::default())))
}

/// Those of a running relay, and those that linger.
fn show_workers(config: &Frozen, report: &mut Report) {
    let Workers { max, idle_timeout, linger, .. } = config.workers;
    let [idle_timeout, linger] = [idle_timeout, linger].map(humantime::format_duration);
    let limits =
        format!("at most {max}; idle for {idle_timeout}, they stop; they linger for {linger}");
    report.add("workers", Ok(limits));
    let records = WorkerFolders::of(&config.data_dir).list().into_iter().filter_map(|it| it.1);
    for WorkerRecord { agent, caller, pid, started_at, reason, .. } in
        records.filter(WorkerRecord::runs)
    {
        let found = format!("pid {pid} has run since {started_at} (reason: {reason})");
        let caller = caller.as_ref().and_then(CallerId::name).map(|name| format!(", {name}"));
        report.add(&format!("worker ({agent}{})", caller.unwrap_or_default()), Ok(found));
    }
}

async fn check_stores(config: &Config, report: &mut Report) {
    let Config { tasks, cluster, .. } = config;
    if tasks.store == StoreKind::Redis {
        let checking = async { RedisTasks::new(&tasks.redis)?.check().await };
        report.add("task store", in_time(redis(checking, "tasks.redis.url")).await);
    }
    if tasks.store == StoreKind::Gcs || tasks.gcs.archive_workspace {
        let checking = async { Bucket::new(&tasks.gcs)?.check().await };
        let found = async { checking.await.map(|()| "it can be reached".into()).map_err(|e| e.0) };
        report.add("bucket", in_time(found).await);
    }
    if cluster.is_on() {
        report.add("cluster", in_time(redis(check_cluster(cluster), "cluster.redis_url")).await);
        report.add("other nodes", in_time(nodes(cluster)).await);
    }
}

async fn redis(checking: impl Future<Output = Result<(), StoreError>>, key: &str) -> Finding {
    let advice = "it must be one primary, not Redis Cluster, with the ACL of docs/task-stores.md";
    checking.await.map_err(|error| format!("{}; check {key} and the server: {advice}", error.0))?;
    Ok("Redis takes the relay's writes and scripts".into())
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

/// `provider` is that of the agent's model, if it chooses one and dsh has it.
async fn model_key(
    client: &Client,
    provider: Option<String>,
    agent: &Agent,
    config: &Frozen,
) -> Result<Finding, DshError> {
    let provider = match provider.or(Some(agent.provider.clone()).filter(|name| !name.is_empty())) {
        Some(provider) => provider,
        None => client
            .models()
            .await?
            .into_iter()
            .next()
            .map(|model| model.provider)
            .unwrap_or_default(),
    };
    Ok(key_finding(match agent_patch::key_variable(&provider, &config.providers) {
        // Without its UI, dsh has no call for this and no way to store a key.
        Some(variable) if lean::is_lean(agent) => {
            Some((variable, std::env::var_os(variable).is_some()))
        }
        Some(variable) => Some((variable, client.has_credential(variable).await?)),
        None => None,
    }))
}

/// From the variable that the provider needs, if any, and whether it is set.
fn key_finding(variable: Option<(&str, bool)>) -> Finding {
    match variable {
        Some((name, true)) => Ok(format!("{name} is set (it was not tried on the model)")),
        Some((name, false)) => Err(format!("dsh has none; set {name} where dsh is started")),
        None => Ok("the settings name none for this provider".into()),
    }
}

/// That of dsh's own `bash` tool. It looks at this machine, which an attached dsh shares, since it has the same files.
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
    target.warnings.iter().for_each(|warning| println!("warn  mirror.url: {warning}"));
    let connected = MirrorDb::connect(&target).await;
    let mut db = connected.map_err(|error| format!("{error}; check mirror.url and the server"))?;
    db.warning().inspect(|warning| println!("warn  mirror: {warning}"));
    Ok(match db.missing_tables().await.map_err(|error| error.to_string())?.as_slice() {
        [] => "connected, and the tables fit".to_owned(),
        missing => format!("connected; the relay will create {}", missing.join(", ")),
    })
}
