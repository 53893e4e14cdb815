//! A fault that cannot be caused from outside. The dsh is a script that names a stand-in's URL.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::ids::CallerId;
use crate::testing::{MockDsh, Stores, soon};

#[actix::test]
async fn a_panic_in_the_pool_keeps_its_workers_and_their_leases() {
    let (dsh, stores) = (MockDsh::start(), Stores::open().await);
    let program = stores.folder.path().join("dsh");
    fs::write(&program, format!("#!/bin/sh\necho 'dsh web: {}'\nexec sleep 60", dsh.url)).unwrap();
    fs::set_permissions(&program, PermissionsExt::from_mode(0o755)).unwrap();
    let launch = |config: &Frozen| {
        Box::new(Launch::new(program, &config.agent, config, Vec::new()).unwrap())
    };
    let pool = stores.pool(|config| DshSource::Launched(launch(config))).await;
    let request = LeaseRequest::new(Purpose::Task, &CallerId::Anonymous, &"s".into());
    let before = soon(pool.first().base.lease(request.clone())).await.unwrap();

    pool.actor.do_send(Command::Panic);
    let after = soon(pool.first().base.lease(request)).await.unwrap();
    assert_eq!(after.link.worker, before.link.worker);
    soon(pool.stop_processes()).await;
    soon(before.revoked()).await;
}
