//! One worker from its start, or its adoption, to its end. It runs as a task that reports to the pool.

use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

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
use crate::dsh::process::Process;
use crate::dsh::sign_in::Endpoint;
use crate::ids::WorkerId;
use crate::secret::Secret;
use crate::stores::workers::{WorkerFolder, WorkerFolders, WorkerRecord};
use crate::time::Timestamp;

const POLL: Duration = Duration::from_secs(1);
const LAST_SWEEP: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Launcher {
    pub factory: WorkerFactory,
    pub folders: WorkerFolders,
    pub settings: Workers,
    pub cores: usize,
}

pub enum Origin {
    New(Reason),
    Adopted(Box<Running>),
}

/// A dsh that serves.
pub struct Running {
    pub worker: Arc<Worker>,
    pub report: Option<Report>,
    /// It was started with other settings.
    pub is_outdated: bool,
    process: Process,
    folder: WorkerFolder,
}

pub struct Report {
    pub status: Status,
    pub has_requests: bool,
    pub asked_at: Instant,
}

/// How the pool ends a worker.
pub enum Ending {
    /// After a last sweep. `is_last` says that its agent is then left without a worker.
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
                Some((Process::adopt(it.agent.clone(), it.pid, &folder.0).ok()?, it))
            };
            let Some((mut process, record)) = record.and_then(open) else {
                folder.remove();
                return None;
            };
            let connected = match homes.iter().find(|home| home.agent.id == record.agent) {
                Some(home) => self.adopt(home, &mut process, &record).await,
                None => Err(WorkerError::Removed),
            };
            match connected {
                Ok((worker, report, is_outdated)) => {
                    Some(Running { worker, report, is_outdated, process, folder })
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
    ) -> Result<(Arc<Worker>, Option<Report>, bool), WorkerError> {
        process.set_linger(self.settings.linger).await?;
        let is_outdated =
            home.launch.as_ref().is_none_or(|it| it.fingerprint() != record.fingerprint);
        // Its output is read meanwhile, since a dsh whose pipe is full waits.
        let connecting =
            self.connect(self.factory.next_id(), home, record.url.clone(), is_outdated);
        let (worker, report) = tokio::select! {
            connected = connecting => connected?,
            cause = process.ended() => return Err(cause.into()),
        };
        info!(agent = %record.agent, pid = record.pid, is_outdated, "adopted dsh");
        Ok((worker, report, is_outdated))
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
            settled_file(&home).map(|(file, _)| std::fs::remove_file(file));
            let running = match origin {
                Origin::Adopted(running) => *running,
                Origin::New(reason) => {
                    let mut running = tokio::select! {
                        started = self.start(&home, id, reason) => {
                            started.map_err(|cause| Failure { reason: Reason::Failed, cause })?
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
            let url = process.url().await?;
            let (worker, report) = self.connect(id, home, url.clone(), false).await?;
            let (agent, pid) = (launch.agent.id.clone(), process.pid());
            let url = if lingers { url } else { Default::default() };
            let (started_at, reason) = (Timestamp::now(), reason.to_string());
            folder.save(&WorkerRecord { agent, pid, started_at, reason, fingerprint, url })?;
            process.set_linger(self.settings.linger).await?;
            Ok((worker, report, process))
        };
        match started.await {
            Ok((worker, report, process)) => {
                Ok(Running { worker, report, is_outdated: false, process, folder })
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
        url: Secret,
        is_outdated: bool,
    ) -> Result<(Arc<Worker>, Option<Report>), WorkerError> {
        let endpoint = Endpoint { url, cookie_file: None };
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
        Running { worker, mut process, folder, .. }: Running,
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
            cause = process.ended() => Err(Failure { reason: Reason::Exited, cause: cause.into() }),
            () = until_silent(&worker, silence) => {
                Err(Failure { reason: Reason::Hung, cause: WorkerError::Hung(silence) })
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
                settled_file(home).map(|(file, fingerprint)| std::fs::write(file, fingerprint));
            }
        }
        worker.stop().await;
        match how {
            Ok(Ending::Linger) => return Ok(Reason::Linger),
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

/// Whether the agent's last worker had these settings, and was idle and swept when it stopped.
pub fn is_settled(home: &Home) -> bool {
    settled_file(home)
        .is_some_and(|(file, wanted)| std::fs::read_to_string(file).ok() == Some(wanted))
}

/// With what it is to hold.
fn settled_file(home: &Home) -> Option<(PathBuf, String)> {
    let launch = home.launch.as_ref().filter(|launch| !launch.agent.id.is_default())?;
    Some((launch.home.with_file_name("settled"), launch.fingerprint()))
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
