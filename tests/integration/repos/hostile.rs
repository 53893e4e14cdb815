//! Nothing that the agent sets up in its workspace runs outside, and no link leads the diff to the host's files.

use super::*;

/// Each trap runs `trap.sh`, which leaves a file in `$TRACES` and in the workspace.
const PLANT: &str = r#"
printf '#!/bin/sh\ntouch "%s/ran" "%s/ran"\ncat\n' "$TRACES" "$PWD" > trap.sh; chmod +x trap.sh; trap=$PWD/trap.sh
commit() { git add -A; git -c user.name=a -c user.email=a@b commit -qm a; }
plant() {
    mkdir -p .git/hooks .git/info
    for hook in pre-commit post-commit post-checkout post-index-change reference-transaction pre-auto-gc fsmonitor-watchman; do cp $trap .git/hooks/$hook; done
    for key in core.fsmonitor core.pager pager.diff core.editor core.sshCommand core.askPass core.alternateRefsCommand credential.helper \
        filter.x.clean filter.x.smudge filter.lfs.clean diff.external diff.x.command diff.x.textconv gpg.program; do git config $key $trap; done
    git config alias.add "!$trap"
    echo '* filter=x diff=x' | tee .gitattributes > .git/info/attributes
    echo dirty >> a.txt
}
for nested in lib new; do (mkdir -p $nested; cd $nested; git init -q; echo n > a.txt; commit; plant); done
printf '[submodule "lib"]\n path = lib\n url = ./lib\n update = !%s\n' $trap > .gitmodules
plant
sed -i 's/"submodules":1/"submodules":0/' .git/dsh-relay.json
ln -s "$SECRET" link; rm -r folder; ln -s "$(dirname "$SECRET")" folder
"#;

async fn assert_no_trace(setup: Setup) {
    let (setup, origin) = with_local_repo(setup);
    let (traces, secret) = (setup.folder().join("traces"), setup.folder().join("host/secret"));
    fs::create_dir(&traces).unwrap();
    write_file(setup.folder(), "host/secret", "only on the host");
    commit(&origin.join("lib"), &[("a.txt", "l")]);
    commit(&origin, &[("folder/secret", "tracked")]);
    let relay = setup.start();
    let first = relay
        .send(with_repo(&bash(&format!("TRACES={traces:?} SECRET={secret:?}\n{PLANT}")), "app"))
        .await;
    let (workspace, mut tasks) =
        (relay.workspace(&first), vec![first.clone(), relay.send(after(&first, "hi")).await]);
    // As on another node, which has only the workspace.
    fs::remove_dir_all(relay.folder().join("data/repos/contexts").join(text(&first["contextId"])))
        .unwrap();
    tasks.push(relay.send(with_options(after(&first, "hi"), json!({"repo": "app"}))).await);
    for task in tasks {
        let expected = [
            ".gitattributes",
            ".gitmodules",
            "a.txt",
            "folder",
            "folder/secret",
            "lib",
            "link",
            "new",
            "trap.sh",
        ];
        assert_eq!(changed_files(&relay, &task).await, expected, "{task}");
        assert!(
            !String::from_utf8_lossy(&relay.patch_of(&task).await).contains("only on the host")
        );
    }
    assert_eq!((files_below(&traces).len(), workspace.join("ran").exists()), (0, false));

    // The traps do work.
    for folder in [".", "lib"] {
        git_command(&workspace.join(folder)).arg("status").output().unwrap();
        fs::remove_file(traces.join("ran")).unwrap();
    }
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn without_a_sandbox() {
    assert_no_trace(Setup::launching()).await;
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn beside_an_attached_dsh_with_the_patch_from_the_docs() {
    let docs = include_str!("../../../docs/repositories.md");
    let (folder, patch) = (scratch(), docs.split("```yaml").nth(1).unwrap().split("```").next());
    write_file(folder.path(), "no-git.yml", patch.unwrap());
    let dsh = Dsh::start_with(&["--patch", folder.path().join("no-git.yml").to_str().unwrap()]);
    assert_no_trace(Setup::attached_to(&dsh.url())).await;
}

#[tokio::test]
#[ignore = "needs git and bubblewrap; scripts/test-all runs it"]
async fn in_a_sandbox() {
    assert_no_trace(Setup::sandboxed()).await;
}

#[tokio::test]
#[ignore = "needs git and bubblewrap; scripts/test-all runs it"]
async fn a_workspace_that_has_become_a_link_shows_nothing_of_the_host() {
    let relay = with_local_repo(Setup::sandboxed()).0.start();
    write_file(relay.folder(), "host/secret", "only on the host");
    let swap = format!("w=$PWD; cd ..; mv $w moved; ln -s {:?} $w", relay.folder().join("host"));
    let task = relay.send_and_allow(with_repo(&with_full_access(&swap), "app")).await;
    assert_eq!(task.get("artifacts"), None, "{task}");
    assert_contains(&task["metadata"]["notDelivered"], "the diff cannot be made");
    for below in ["/files", "/files/secret"] {
        assert_eq!(relay.fetch(&relay.of_context(&task, below)).await.status(), 404);
    }
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn no_agent_can_change_the_cache() {
    let (setup, origin) = with_local_repo(Setup::attached());
    let relay = setup.start();
    let spoil = "chmod -R u+w .git; for f in $(find .git/objects -type f); do echo x > $f; done; echo beta > a.txt";
    let first = relay.send(with_repo(&bash(spoil), "app")).await;
    assert_eq!(changed_files(&relay, &first).await, ["a.txt"]);
    let second = relay.send(with_repo("hi", "app")).await;
    git(&relay.workspace(&second), "fsck");
    assert_eq!(tree_hash(&relay.workspace(&second)), tree_hash(&origin));
}

#[tokio::test]
#[ignore = "takes long; scripts/test-all runs it"]
async fn dsh_still_lists_the_edits_of_its_file_tools_for_its_ui() {
    let relay = Setup::launching().start();
    let (session, mut socket) = (relay.create().await, relay.socket().await);
    socket.follow(&session).await;
    relay.prompt(&session, &write("a.txt", "alpha")).await;
    let ends_the_wait = |item: &Value| {
        ["workspace/changes", "turn/end"].iter().any(|kind| item["event"]["type"] == *kind)
    };
    assert_eq!(socket.until(&session, ends_the_wait).await["event"]["type"], "workspace/changes");
}
