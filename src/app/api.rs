//! Makes the services out of the actors' handles.

use std::sync::Arc;

use super::actors::Actors;
use super::storage::Storage;
use crate::actors::pool::{Homes, Pool};
use crate::http::Api;
use crate::locks::KeyedLocks;
use crate::net::{Fetcher, Guard};
use crate::secret::Secret;
use crate::services::a2a::{
    A2aService, A2aServices, Endpoint, Forwarder, Intake, LiveTasks, Placement, PushConfigs,
    RepoIntake, Sender, TaskReader,
};
use crate::services::access::{Access, Rates};
use crate::services::admin::Admin;
use crate::services::body_memory::BodyMemory;
use crate::services::chats::Chats;
use crate::services::console::{Console, Conversations, SessionLists, TaskPages};
use crate::services::contexts::{BundleUploads, Contexts, WorkspaceFiles};
use crate::services::downloads::Downloads;
use crate::services::gateway::{self, Gateway, LocalGateway, RemoteGateways};
use crate::services::health::Health;
use crate::services::oidc::{Issuer, SignIn};
use crate::services::peers::Peers;
use crate::services::removal::Removal;
use crate::services::reports::Reports;
use crate::services::slots::Slots;
use crate::services::webhooks::Webhooks;
use crate::services::workers::Workers;
use crate::stores::bundles::Bundles;

pub fn assemble(actors: &Actors, capture_token: Secret, is_demo: bool) -> reqwest::Result<Api> {
    let Actors {
        config,
        settings,
        metrics,
        storage: Storage { journal, cluster, audit, ledger, events, .. },
        ..
    } = actors;
    let peers = Peers::new(config.cluster.secret.clone(), metrics.clone())?;
    let node =
        cluster.as_ref().map(|cluster| (cluster.id().to_owned(), config.cluster.secret.clone()));
    let (pool, streams) =
        (&actors.pool, Slots::new(config.limits.open_streams, metrics.open_streams.clone()));
    let fetcher = Fetcher::new(config.server.allow_private_urls)?;
    let services = pool
        .all()
        .map(|homes| (homes.agent.id.clone(), a2a(actors, homes, &peers, &streams, &fetcher)));
    let a2a = A2aServices(Arc::new(services.collect()));
    let agents = pool.all().map(|homes| {
        let endpoint = Endpoint::of(homes.agent.clone());
        let gateway = gateway(actors, pool.only(homes), &endpoint.path, &peers);
        (endpoint, gateway)
    });
    let (agents, gateway) = (agents.collect(), gateway(actors, pool.clone(), "", &peers));
    let console = console(actors, &a2a, &gateway, &peers);
    let issuer = Issuer::new(&config.data_dir);
    actors.group.run("reader of the OIDC keys", issuer.clone().keep_current(settings.clone()));
    Ok(Api {
        access: Access {
            settings: settings.clone(),
            issuer: issuer.clone(),
            rates: Rates::new(config.limits.requests_per_minute),
            node,
            capture_token,
            audit: audit.clone(),
            metrics: metrics.clone(),
        },
        sign_in: SignIn::new(issuer, settings.clone()),
        reports: Reports {
            ledger: ledger.clone(),
            events: events.clone(),
            audit: audit.clone(),
            cluster: cluster.clone(),
            peers: peers.clone(),
        },
        removal: Removal {
            remover: actors.remover.clone(),
            audit: audit.clone(),
            cluster: cluster.clone(),
            peers: peers.clone(),
        },
        contexts: Contexts {
            tasks: actors.storage.tasks.clone(),
            files: WorkspaceFiles {
                pool: pool.clone(),
                store: actors.storage.files.clone(),
                archiver: actors.remover.archiver.clone(),
            },
            uploads: BundleUploads::new(
                Bundles::new(&config.data_dir),
                actors.storage.files.clone(),
                config.limits.repo_bytes,
            ),
            remover: actors.remover.clone(),
            audit: audit.clone(),
            cluster: cluster.clone(),
            peers: peers.clone(),
        },
        downloads: Downloads {
            files: actors.storage.files.clone(),
            is_clustered: cluster.is_some(),
            a2a: a2a.clone(),
            conversations: console.conversations.clone(),
            remote: gateway.remote.clone(),
            peers: peers.clone(),
        },
        webhooks: Webhooks {
            journal: journal.clone(),
            cluster: cluster.clone(),
            peers: peers.clone(),
            settings: settings.clone(),
        },
        admin: Admin {
            pool: actors.pool.clone(),
            tasks: actors.storage.tasks.clone(),
            journal: journal.clone(),
            mirror: actors.mirror.clone(),
            cluster: cluster.clone(),
            peers: peers.clone(),
            audit: audit.clone(),
            settings: settings.clone(),
        },
        workers: Workers {
            pool: pool.clone(),
            audit: audit.clone(),
            cluster: cluster.clone(),
            peers: peers.clone(),
        },
        health: console.health.clone(),
        chats: Chats { store: actors.storage.chats.clone(), settings: settings.clone() },
        a2a,
        peers,
        gateway,
        console,
        config: config.clone(),
        settings: settings.clone(),
        base: Endpoint::base(pool.first().agent.clone(), config.a2a.base_path.clone()),
        agents,
        cluster: cluster.clone(),
        metrics: metrics.clone(),
        is_demo,
    })
}

fn a2a(
    actors: &Actors,
    homes: &Arc<Homes>,
    peers: &Peers,
    streams: &Slots,
    fetcher: &Fetcher,
) -> A2aService {
    let agent = &homes.agent;
    let Actors {
        config,
        metrics,
        publisher,
        storage: Storage { tasks, directory, cluster, audit, files, .. },
        ..
    } = actors;
    let reader = TaskReader {
        agent: agent.clone(),
        tasks: tasks.clone(),
        directory: directory.clone(),
        files: files.clone(),
        publisher: publisher.clone(),
        cluster: cluster.clone(),
    };
    let placement =
        Placement { cluster: cluster.clone(), tasks: tasks.clone(), reader: reader.clone() };
    let push_configs = PushConfigs { reader: reader.clone(), pusher: actors.pusher.clone() };
    let live = LiveTasks {
        agent: agent.clone(),
        reader: reader.clone(),
        registry: actors.registry.clone(),
        slots: streams.clone(),
        audit: audit.clone(),
        metrics: metrics.clone(),
    };
    let sender = Sender {
        agent: agent.clone(),
        intake: Intake {
            style: agent.style,
            fetcher: fetcher.clone(),
            download_bytes: config.limits.download_bytes,
            files: files.clone(),
            directory: directory.clone(),
        },
        repo_intake: RepoIntake {
            files: files.clone(),
            bundles: Bundles::new(&config.data_dir),
            guard: Guard::new(config.server.allow_private_urls),
        },
        placement: placement.clone(),
        reader: reader.clone(),
        live: live.clone(),
        push_configs: push_configs.clone(),
        tasks: tasks.clone(),
        directory: directory.clone(),
        quota: actors.quota.clone(),
        audit: audit.clone(),
        homes: homes.clone(),
        cluster: cluster.clone(),
        message_locks: publisher
            .as_ref()
            .filter(|publisher| publisher.keeps_content())
            .map(|_| KeyedLocks::new()),
    };
    let forwarder = Forwarder { peers: peers.clone(), files: files.clone(), style: agent.style };
    A2aService { placement, forwarder, reader, live, sender, push_configs }
}

/// For the agents of `pool`, at the gateway's path after `prefix`.
fn gateway(actors: &Actors, pool: Pool, prefix: &str, peers: &Peers) -> Gateway {
    let Storage { journal, tasks, directory, cluster, .. } = &actors.storage;
    Gateway {
        local: LocalGateway {
            pool,
            directory: directory.clone(),
            quota: actors.quota.clone(),
            registry: actors.registry.clone(),
            audit: actors.storage.audit.clone(),
            repos: actors.repos.clone(),
            tasks: tasks.clone(),
            journal: journal.clone(),
            cluster: cluster.clone(),
        },
        remote: RemoteGateways {
            cluster: cluster.clone(),
            peers: peers.clone(),
            directory: directory.clone(),
            path: format!("{prefix}{}", gateway::PATH),
        },
    }
}

fn console(actors: &Actors, a2a: &A2aServices, gateway: &Gateway, peers: &Peers) -> Console {
    let Actors {
        pool, settings, storage: Storage { journal, tasks, directory, cluster, .. }, ..
    } = actors;
    Console {
        gateway: gateway.clone(),
        sessions: SessionLists {
            gateway: gateway.local.clone(),
            pool: pool.clone(),
            journal: journal.clone(),
            directory: directory.clone(),
            tasks: tasks.clone(),
            node: cluster.as_ref().map(|cluster| cluster.id().to_owned()).unwrap_or_default(),
        },
        conversations: Conversations {
            gateway: gateway.local.clone(),
            journal: journal.clone(),
            mirror: actors.mirror.clone(),
        },
        tasks: TaskPages {
            a2a: a2a.clone(),
            tasks: tasks.clone(),
            settings: settings.clone(),
            cluster: cluster.clone(),
            peers: peers.clone(),
        },
        health: Health {
            config: actors.config.clone(),
            settings: settings.clone(),
            pool: pool.clone(),
            tasks: tasks.clone(),
            publisher: actors.publisher.clone(),
            journal: journal.clone(),
            cluster: cluster.clone(),
            body_memory: Arc::new(BodyMemory::new(actors.config.limits.body_memory_bytes)),
            metrics: actors.metrics.clone(),
        },
    }
}
