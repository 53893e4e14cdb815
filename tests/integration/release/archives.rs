//! The workspace archives of a release: those in its bucket, and one that had yet to be uploaded.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::fixture::*;
use crate::support::*;

fn archiving(gcs: &MockGcs, setup: Setup) -> Setup {
    gcs.serve(setup).set("tasks.gcs.archive_workspace", "true")
}

#[tokio::test]
async fn a_workspace_comes_back_from_the_bucket_on_a_new_host() {
    for release in Release::all() {
        let (gcs, dsh) = (release.bucket(), Dsh::start());
        let relay = archiving(&gcs, Setup::attached_to(&dsh.url())).start();
        let archived = release.task("anonymous-archived");
        let task = relay.send(after(archived, "hello")).await;
        assert_eq!(task["metadata"]["workspaceRestoredFrom"], archived["id"], "{task}");

        let workspace = relay.workspace(&task);
        let (tools, script) = (workspace.join("tools"), workspace.join("tools/résumé.sh"));
        assert_eq!(fs::read(workspace.join("a.txt")).unwrap(), b"alpha");
        assert_eq!(fs::read(&script).unwrap(), b"#!/bin/sh\r\n");
        assert_eq!(fs::metadata(&script).unwrap().permissions().mode() & 0o777, 0o750);
        assert_eq!(fs::read_link(tools.join("link")).unwrap(), Path::new("../a.txt"));
        assert!(tools.join("empty").is_dir());
    }
}

#[tokio::test]
async fn an_archive_that_was_waiting_is_uploaded_and_becomes_the_newest() {
    for release in Release::all() {
        let gcs = release.bucket();
        let (setup, _inbox) = release.install(archiving(&gcs, Setup::without_dsh())).await;
        let stored = gcs.names().len();
        let old = setup.start();
        eventually("the archive is up", async || {
            gcs.names().len() > stored && old.metric("archives_waiting").await == 0.0
        })
        .await;

        let dsh = Dsh::start();
        let (new, ann) = start_for("ann", archiving(&gcs, Setup::attached_to(&dsh.url())));
        let presented = release.task("ann-presented");
        let task = ann.send(after(presented, "hello")).await;
        assert_eq!(task["metadata"]["workspaceRestoredFrom"], presented["id"], "{task}");
        let workspace = new.folder().join("data/workspaces").join(&ann.sessions().await[0]);
        for (name, content) in release.expected["presented"].as_object().unwrap() {
            assert_eq!(fs::read(workspace.join(name)).unwrap(), decoded(content));
        }
    }
}
