//! One worker from its start, or its adoption, to its end. It runs as a task that reports to the pool.

use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::ArbiterHandle;
use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::actor::Command;
use super::home::Home;
use super::housekeeping::Housekeeper;
use crate::actors::worker::{Worker, WorkerError, WorkerFactory, check_agent};
use crate::config::Workers;
use crate::domain::pool::Reason;
use crate::dsh::DshError;
use crate::dsh::control::{Activity, Status};
use crate::dsh::launch::Launch;
use crate::dsh::process::{LaunchError, Process};
use crate::dsh::sign_in::Endpoint;
use crate::ids::{HomeId, WorkerId};
use crate::sandbox::proxy::Proxies;
use crate::stores::workers::{WorkerFolder, WorkerFolders, WorkerRecord};
use crate::time::Timestamp;

const POLL: Duration = Duration::from_secs(1);
const FIRST_CALLS: Duration = Duration::from_secs(45);
const LAST_SWEEP: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Launcher {
    pub factory: WorkerFactory,
    pub folders: WorkerFolders,
    pub settings: Workers,
    pub cores: usize,
    /// The thread of the sandboxes' proxies, if any agent has a sandbox.
    pub proxy_thread: Option<ArbiterHandle>,
}

pub enum Origin {
    New(Reason),
    Adopted(Box<Running>),
}

/// A dsh that serves.
pub struct Running {
    pub home: HomeId,
    pub worker: Arc<Worker>,
    pub report: Option<Report>,
    /// It was started with other settings.
    pub is_outdated: bool,
    process: Process,
    folder: WorkerFolder,
    proxies: Option<Proxies>,
}

pub struct Report {
    pub status: Status,
    pub has_requests: bool,
    pub asked_at: Instant,
}

/// How the pool ends a worker.
pub enum Ending {
    /// After a last sweep. `is_last` says that its home is then left without a worker.
    Sweep {
        reason: Reason,
        is_last: bool,
    },
    Now,
    /// It is left for the next relay.
    Linger,
}

pub struct Failure {
    pub reason: Reason,
    pub cause: WorkerError,
}

impl Failure {
    /// `reason` unless the cause is a limit.
    fn new(reason: Reason, cause: WorkerError) -> Self {
        let is_limit = matches!(cause, WorkerError::Launch(LaunchError::Limit(_)));
        Self { reason: if is_limit { Reason::Limit } else { reason }, cause }
    }
}

impl Launcher {
    /// Gives a home that launches nothing its one worker.
    pub async fn attach(&self, home: &Home, endpoint: Option<Endpoint>) -> Result<(), WorkerError> {
        let mut worker = self.factory.connect(self.factory.next_id(), home, endpoint).await?;
        if let Ok(connection) = worker.link.connection() {
            worker.model = check_agent(&home.agent, &connection.client).await?;
        }
        self.factory.watcher(&worker, None, false).start(&worker.actors);
        home.roster().serving = Some(Arc::new(worker));
        Ok(())
    }

    /// Newest first. What cannot be adopted is ended.
    pub async fn adopt_all(&self, homes: &[Arc<Home>]) -> Vec<Running> {
        let adopt = async |(folder, record): (WorkerFolder, Option<WorkerRecord>)| {
            let open = |it: WorkerRecord| {
                Some((
                    Process::adopt(it.agent.clone(), it.pid, &folder.0, it.caller.is_some())
                        .ok()?,
                    it,
                ))
            };
            let Some((mut process, record)) = record.and_then(open) else {
                folder.remove();
                return None;
            };
            let home = HomeId { agent: record.agent.clone(), caller: record.caller.clone() };
            let connected = match homes.iter().find(|it| it.id == home) {
                Some(home) => self.adopt(home, &mut process, &record).await,
                None => Err(WorkerError::Removed),
            };
            match connected {
                Ok((worker, report, is_outdated, proxies)) => {
                    Some(Running { home, worker, report, is_outdated, process, folder, proxies })
                }
                Err(cause) => {
                    warn!(agent = %record.agent, pid = record.pid, "ending a lingering dsh: {cause}");
                    process.stop().await;
                    folder.remove();
                    None
                }
            }
        };
        join_all(self.folders.list().into_iter().map(adopt)).await.into_iter().flatten().collect()
    }

    async fn adopt(
        &self,
        home: &Home,
        process: &mut Process,
        record: &WorkerRecord,
    ) -> Result<(Arc<Worker>, Option<Report>, bool, Option<Proxies>), WorkerError> {
        process.set_linger(self.settings.linger).await?;
        let is_outdated =
            home.launch.as_ref().is_none_or(|it| it.fingerprint() != record.fingerprint);
        let proxies = self.start_proxies(home, process).await?;
        let endpoint = Endpoint::launched(record.url.clone(), process);
        // Its output is read meanwhile, since a dsh whose pipe is full waits.
        let connecting = self.connect(self.factory.next_id(), home, endpoint, is_outdated);
        let (worker, report) = tokio::select! {
            connected = connecting => connected?,
            cause = process.ended() => return Err(cause.into()),
        };
        info!(agent = %record.agent, pid = record.pid, is_outdated, "adopted dsh");
        Ok((worker, report, is_outdated, proxies))
    }

    /// With the settings of now, also for a sandbox that was started with others.
    async fn start_proxies(
        &self,
        home: &Home,
        process: &mut Process,
    ) -> Result<Option<Proxies>, LaunchError> {
        let listeners = process.listeners().await?;
        let (Some(thread), Some(control), Some(confinement)) =
            (&self.proxy_thread, &process.control, home.confinement())
        else {
            return Ok(None);
        };
        let account = self.factory.account(home.namespace(), control);
        Ok(Some(Proxies::start(
            thread,
            listeners,
            (confinement.sandbox.clone(), account),
            control.meter.clone(),
        )))
    }

    pub async fn run(
        self,
        home: Arc<Home>,
        id: WorkerId,
        origin: Origin,
        mut ending: oneshot::Receiver<Ending>,
    ) {
        let life = async {
            let was_settled = is_settled(&home);
            settled_file(&home).map(std::fs::remove_file);
            let running = match origin {
                Origin::Adopted(running) => *running,
                Origin::New(reason) => {
                    let mut running = tokio::select! {
                        started = self.start(&home, id, reason) => {
                            started.map_err(|cause| Failure::new(Reason::Failed, cause))?
                        }
                        _ = &mut ending => return Ok(Reason::Shutdown),
                    };
                    home.pool
                        .do_send(Command::Ready(running.worker.clone(), running.report.take()));
                    running
                }
            };
            self.serve(&home, running, was_settled, ending).await
        };
        let panicked = Failure { reason: Reason::Failed, cause: WorkerError::Panicked };
        let how = AssertUnwindSafe(life).catch_unwind().await.unwrap_or(Err(panicked));
        self.factory.directory.replace_running(id, Default::default(), Default::default());
        home.pool.do_send(Command::Ended(id, how));
    }

    async fn start(
        &self,
        home: &Home,
        id: WorkerId,
        reason: Reason,
    ) -> Result<Running, WorkerError> {
        let launch = home.launch.as_ref().ok_or(WorkerError::Removed)?;
        let (folder, lingers) = (self.folders.create(), super::lingers(&self.settings));
        let folder = folder?;
        let started = async {
            let fingerprint = launch.fingerprint();
            let mut process = Process::spawn(launch, &folder.0, lingers).await?;
            let proxies = self.start_proxies(home, &mut process).await?;
            let url = process.url().await?;
            let endpoint = Endpoint::launched(url.clone(), &process);
            let (worker, report) = tokio::select! {
                connected = self.connect(id, home, endpoint, false) => connected?,
                cause = process.ended() => return Err(cause.into()),
            };
            let (HomeId { agent, caller }, pid) = (home.id.clone(), process.pid());
            let url = if lingers { url } else { Default::default() };
            let (started_at, reason) = (Timestamp::now(), reason.to_string());
            folder.save(&WorkerRecord {
                agent,
                caller,
                pid,
                started_at,
                reason,
                fingerprint,
                url,
            })?;
            process.set_linger(self.settings.linger).await?;
            Ok((worker, report, process, proxies))
        };
        match started.await {
            Ok((worker, report, process, proxies)) => {
                let home = home.id.clone();
                Ok(Running { home, worker, report, is_outdated: false, process, folder, proxies })
            }
            Err(cause) => {
                folder.remove();
                Err(cause)
            }
        }
    }

    async fn connect(
        &self,
        id: WorkerId,
        home: &Home,
        endpoint: Endpoint,
        is_outdated: bool,
    ) -> Result<(Arc<Worker>, Option<Report>), WorkerError> {
        // One in a sandbox could keep the relay waiting for ever.
        let patience = if endpoint.sandbox.is_some() { FIRST_CALLS } else { Duration::MAX };
        let connected =
            timeout(patience, self.link_and_check(id, home, endpoint, is_outdated)).await;
        connected
            .map_err(|_| DshError::Protocol(format!("it was not ready within {FIRST_CALLS:?}")))?
    }

    async fn link_and_check(
        &self,
        id: WorkerId,
        home: &Home,
        endpoint: Endpoint,
        is_outdated: bool,
    ) -> Result<(Arc<Worker>, Option<Report>), WorkerError> {
        let mut worker = self.factory.connect(id, home, Some(endpoint)).await?;
        let connection = worker.link.connection()?;
        let checked = check_agent(&home.agent, &connection.client).await;
        // One that is outdated only finishes what it has, with the model that it has.
        worker.model = if is_outdated { checked.unwrap_or_default() } else { checked? };
        let report = report(&worker).await;
        if report.is_none() {
            warn!(agent = %home.agent.id, "dsh does not say when it is idle, so it is never stopped");
        }
        Ok((Arc::new(worker), report))
    }

    async fn serve(
        &self,
        home: &Arc<Home>,
        Running { worker, mut process, folder, proxies: _proxies, .. }: Running,
        was_settled: bool,
        ending: oneshot::Receiver<Ending>,
    ) -> Result<Reason, Failure> {
        let housekeeper = Housekeeper::new(home.clone(), worker.link.clone(), &self.settings);
        let watcher = self.factory.watcher(&worker, Some(housekeeper), was_settled);
        let watching = worker.actors.subgroup();
        watcher.clone().start(&watching);
        let silence = self.settings.hang_timeout;
        let how = tokio::select! {
            ending = ending => Ok(ending.unwrap_or(Ending::Now)),
            cause = process.ended() => {
                if let LaunchError::Limit(limit) = cause {
                    let _ = worker.exceeded.set(limit);
                }
                Err(Failure::new(Reason::Exited, cause.into()))
            }
            () = until_silent(&worker, silence) => {
                Err(Failure { reason: Reason::Hung, cause: WorkerError::Hung(silence) })
            }
            cause = worker.unchecked.wait() => {
                Err(Failure::new(Reason::Exited, WorkerError::Unchecked(cause.clone())))
            }
            () = keep_reporting(home, &worker) => Ok(Ending::Now),
        };
        watching.stop().await;
        if let Ok(Ending::Sweep { is_last, .. }) = how {
            let settling = async {
                let is_idle = report(&worker).await.is_some_and(|report| report.is_idle());
                watcher.sweep().await.is_ok() && is_idle
            };
            if timeout(LAST_SWEEP, settling).await == Ok(true) && is_last {
                settled_file(home).map(|file| std::fs::write(file, settings_to_try(home)));
            }
        }
        worker.stop().await;
        match how {
            Ok(Ending::Linger) => return Ok(Reason::Linger),
            // Only this one may be stopped while browsers show its requests.
            Ok(Ending::Sweep { reason: Reason::Admin, .. }) => {
                home.notices.cut(DshError::NotRunning);
                process.stop().await;
            }
            Ok(_) => process.stop().await,
            Err(_) => {
                home.notices.cut(DshError::NotRunning);
                process.kill().await;
            }
        }
        folder.remove();
        how.map(
            |ending| {
                if let Ending::Sweep { reason, .. } = ending { reason } else { Reason::Shutdown }
            },
        )
    }
}

/// Whether the home's last worker had these settings, and was idle and swept when it stopped.
pub fn is_settled(home: &Home) -> bool {
    let saved = settled_file(home).and_then(|file| std::fs::read_to_string(file).ok());
    saved.is_some_and(|saved| saved == settings_to_try(home))
}

fn settled_file(home: &Home) -> Option<PathBuf> {
    let launch = home.launch.as_ref().filter(|_| !home.is_warm)?;
    Some(home.confinement().map_or(launch.home.with_file_name("settled"), |it| it.folder.settled()))
}

/// New ones are tried once for the agent, and not for each caller.
fn settings_to_try(home: &Home) -> String {
    home.launch.iter().filter(|_| !home.is_a_callers()).map(Launch::fingerprint).collect()
}

impl Report {
    fn is_idle(&self) -> bool {
        let Status { sessions, scheduled, .. } = &self.status;
        scheduled.is_empty() && sessions.values().all(|activity| *activity == Activity::Quiet)
    }
}

async fn report(worker: &Worker) -> Option<Report> {
    let asked_at = Instant::now();
    let status = worker.link.connection().ok()?.client.status().await.ok()?;
    let has_requests = !worker.switchboard.offered().await.ok()?.is_empty();
    Some(Report { status, has_requests, asked_at })
}

/// Returns if the pool is gone.
async fn keep_reporting(home: &Home, worker: &Worker) {
    while home.pool.connected() {
        sleep(POLL).await;
        if let Some(report) = report(worker).await {
            home.pool.do_send(Command::Report(worker.link.worker, report));
        }
    }
}

/// It counts its own waits, so that time for which the relay itself was suspended is not held against dsh.
async fn until_silent(worker: &Worker, silence: Duration) {
    let (mut heard, mut waited) = (worker.link.frames_heard(), Duration::ZERO);
    while waited < silence {
        sleep(POLL).await;
        let before = std::mem::replace(&mut heard, worker.link.frames_heard());
        waited = if heard == before { waited + POLL } else { Duration::ZERO };
    }
}
