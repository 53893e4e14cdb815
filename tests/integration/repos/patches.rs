//! The diff gives the tree of the workspace.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;

use fastrand::Rng;

use super::*;

const EDITS: &str = r"
echo more >> README.md
printf 'one\r\ntwo\r\n' > 'docs/größe und 名前.txt'
printf 'one\r\nTWO\r\n' > crlf.txt
head -c 300000 /dev/urandom > noise.bin
printf '\0\1' >> docs/console.png
rm LICENSE
git mv docs/a2a.md docs/protocol.md
git -c user.name=a -c user.email=a@b commit -qam committed
mv src/lib.rs src/library.rs
chmod +x build.rs
chmod -x scripts/bench
ln -s README.md link
mkdir -p target && echo ignored > target/out
git add -A && git write-tree
";

async fn assert_the_patch_gives_the_agents_tree(setup: Setup) {
    let (relay, folder) = (setup.start(), scratch());
    git(folder.path(), &format!("clone --quiet {} clone", env!("CARGO_MANIFEST_DIR")));
    let clone = folder.path().join("clone");
    commit(&clone, &[("crlf.txt", "one\r\ntwo\r\n")]);
    let mut send = relay.command("send");
    let sent = send
        .args(["--repo", ".", "--diff", "../fix.patch", &bash(EDITS)])
        .current_dir(&clone)
        .output()
        .unwrap();
    assert!(sent.status.success(), "{sent:?}");
    assert_contains(String::from_utf8_lossy(&sent.stderr), "11 files changed");

    assert_eq!(git(&clone, "status --porcelain"), "");
    git(&clone, "apply ../fix.patch");
    assert_contains(
        String::from_utf8_lossy(&sent.stdout),
        &format!("tool said: {}", tree_hash(&clone)),
    );
    let patch = fs::read(folder.path().join("fix.patch")).unwrap();
    for line in
        ["rename to docs/protocol.md", "new mode 100755", "GIT binary patch", "deleted file mode"]
    {
        assert_contains(String::from_utf8_lossy(&patch), line);
    }
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn on_this_project() {
    assert_the_patch_gives_the_agents_tree(Setup::launching()).await;
}

#[tokio::test]
#[ignore = "needs git and bubblewrap; scripts/test-all runs it"]
async fn on_this_project_in_a_sandbox() {
    assert_the_patch_gives_the_agents_tree(Setup::sandboxed()).await;
}

fn random_path(random: &mut Rng) -> PathBuf {
    const NAMES: [&[u8]; 12] = [
        b"a",
        b"b.txt",
        b"c d",
        "é名".as_bytes(),
        b"\xff",
        b"-x",
        b"q\"\\",
        b"t\tn\n",
        b"*",
        b":e",
        b"o.log",
        b"w.bat",
    ];
    (0..random.usize(1..=3))
        .map(|_| OsStr::from_bytes(NAMES[random.usize(..NAMES.len())]))
        .collect()
}

fn random_content(random: &mut Rng) -> Vec<u8> {
    const PIECES: [&[u8]; 8] = [
        b"one\n",
        b"two\r\n",
        b"-- \n",
        b"\\ No newline",
        b"\xe9 \n",
        b"\n",
        b"@@ -1 +1 @@\n",
        b"\t",
    ];
    match random.usize(..5) {
        0 => (0..random.usize(..3000)).map(|_| random.u8(..)).collect(),
        _ => (0..random.usize(..30))
            .flat_map(|_| PIECES[random.usize(..PIECES.len())])
            .copied()
            .collect(),
    }
}

/// Whatever is in the way goes, so files, folders and links take each other's places.
fn make_room(root: &Path, path: &Path) -> PathBuf {
    for above in Vec::from_iter(path.ancestors().skip(1)).into_iter().rev() {
        let _ = fs::remove_file(root.join(above));
    }
    let place = root.join(path);
    fs::create_dir_all(place.parent().unwrap()).unwrap();
    let _ = fs::remove_file(&place).or_else(|_| fs::remove_dir_all(&place));
    place
}

fn edit(root: &Path, random: &mut Rng) {
    let mut files = files_below(root);
    files.retain(|it| !it.strip_prefix(root).unwrap().as_os_str().as_bytes().starts_with(b".git"));
    files.sort();
    let (file, path) = (random.choice(&files), random_path(random));
    match (random.usize(..8), file) {
        (0, Some(file)) => fs::remove_file(file).unwrap(),
        (1, Some(file)) => {
            let content = fs::read(file).unwrap();
            fs::remove_file(file).unwrap();
            fs::write(make_room(root, &path), content).unwrap();
        }
        (2, Some(file)) => {
            let mode = file.metadata().unwrap().permissions().mode() ^ 0o111;
            fs::set_permissions(file, PermissionsExt::from_mode(mode)).unwrap();
        }
        (3, Some(file)) => {
            let mut content = fs::read(file).unwrap();
            let at = random.usize(..=content.len());
            content.splice(at..at, random_content(random));
            fs::write(file, content).unwrap();
        }
        // Neither its size nor its time shows it.
        (4, Some(file)) => {
            let (modified, mut content) =
                (file.metadata().unwrap().modified().unwrap(), fs::read(file).unwrap());
            content.reverse();
            fs::write(file, content).unwrap();
            fs::File::open(file).unwrap().set_modified(modified).unwrap();
        }
        // `git apply` cannot put a folder in the place of a link that leads to itself, so none does.
        (5, _) => {
            let target = if random.bool() {
                ".".into()
            } else {
                Path::new("absent").join(random_path(random))
            };
            symlink(target, make_room(root, &path)).unwrap();
        }
        _ => fs::write(make_room(root, &path), random_content(random)).unwrap(),
    }
}

/// By a repository that has never seen the files, so that it reads them all.
fn hash_afresh(workspace: &Path, origin: &Path) -> String {
    let folder = scratch();
    git(folder.path(), &format!("clone --quiet --bare {} .", origin.display()));
    let in_it = |arguments| {
        git(workspace, &format!("--git-dir={} --work-tree=. {arguments}", folder.path().display()))
    };
    ["read-tree HEAD", "add --all", "write-tree"].map(in_it)[2].clone()
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn after_random_edits() {
    let (setup, origin) = with_local_repo(Setup::attached());
    let relay = setup.start();
    let seeds = std::env::var("RELAY_TEST_SEED")
        .map_or(0..12, |it| it.parse().map(|seed| seed..seed + 1).unwrap());
    for seed in seeds {
        let random = &mut Rng::with_seed(seed);
        (0..30).for_each(|_| edit(&origin, random));
        commit(&origin, &[(".gitignore", "*.log\n")]);
        let first = relay.send(with_repo("hi", "app")).await;
        let workspace = relay.workspace(&first);
        for round in 0..3 {
            (0..random.usize(1..15)).for_each(|_| edit(&workspace, random));
            if random.bool() {
                commit(&workspace, &[]);
            }
            let task = relay.send(after(&first, "hi")).await;
            assert_eq!(task["metadata"].get("notDelivered"), None, "seed {seed}");
            assert_eq!(
                patched(&relay, &task, &origin).await,
                hash_afresh(&workspace, &origin),
                "seed {seed}, round {round}"
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn each_task_has_all_changes_however_it_ends_and_no_change_is_stated() {
    let (setup, origin) = with_local_repo(Setup::attached());
    let (relay, base) = (setup.start(), git(&origin, "rev-parse HEAD"));
    let agent = relay.agent("default");
    let events = agent.stream(with_repo("hi", "app")).await.end().await;
    assert_eq!((events.answer(), events.words("checkout")), ("echo: hi".into(), String::new()));
    assert_eq!(events.updates("checkout").into_iter().map(state).collect::<Vec<_>>(), ["WORKING"]);
    let first = agent.get(&events.seen[0]["task"]).await;
    let unchanged = json!({
        "artifactId": "diff", "name": "diff", "description": "Nothing has changed",
        "parts": [{"raw": "", "filename": "changes.diff", "mediaType": "text/x-diff"}],
        "metadata": {"baseCommit": base, "filesChanged": 0, "insertions": 0, "deletions": 0},
    });
    assert_eq!(*diff_of(&first), unchanged);
    assert_eq!(
        first["metadata"]["repo"],
        json!({"name": "app", "commit": base, "submodules": 0, "lfsFiles": 0})
    );

    let edited = agent.send(after(&first, &bash("echo beta > a.txt; seq 3 > b.txt"))).await;
    let counts = json!({"baseCommit": base, "filesChanged": 2, "insertions": 4, "deletions": 1});
    assert_eq!(diff_of(&edited)["metadata"], counts);
    let old = agent.version(None).result("tasks/get", json!({"id": edited["id"]})).await;
    assert_eq!(
        (&diff_of(&old)["metadata"], &diff_of(&old)["parts"][0]["kind"]),
        (&counts, &json!("file"))
    );

    let failed = agent.send(after(&first, "@fail 400")).await;
    let running = relay.stream(after(&first, "@stream 100000 50")).await.answering().await;
    write_file(&relay.workspace(&first), "c.txt", "gamma");
    let canceled = agent.cancel(&running).await;
    assert_eq!((state(&failed), state(&canceled)), ("FAILED", "CANCELED"));
    assert_eq!(changed_files(&agent, &failed).await, ["a.txt", "b.txt"]);
    assert_eq!(changed_files(&agent, &canceled).await, ["a.txt", "b.txt", "c.txt"]);

    let anew = "rm -rf .git c.txt; git init -q; echo b.txt > .gitignore";
    let task = agent.send(after(&first, &bash(anew))).await;
    assert_eq!(changed_files(&agent, &task).await, [".gitignore", "a.txt"]);
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn submodules_lfs_and_nested_repositories_are_named() {
    let (setup, origin) = with_local_repo(Setup::attached());
    for name in ["lib", "old"] {
        commit(&origin.join(name), &[("l.txt", "l")]);
    }
    commit(&origin, &[(".gitattributes", "*.psd filter=lfs\n"), ("art.psd", "version 1\n")]);
    let relay = setup.start();
    let events = relay.stream(with_repo("hi", "app")).await.end().await;
    assert_contains(events.words("checkout"), "Fetching app");
    let omissions = [
        "submodules are not checked out: lib, old",
        "files of Git LFS are only their pointers: art.psd",
    ];
    assert_eq!(events.words("not-delivered"), omissions.concat());
    assert_eq!(events.closing()["metadata"]["notDelivered"], json!(omissions));

    let nest = "rmdir old; echo x > lib/x; git init -q empty; touch empty/f; git clone -q . full; echo b > b.txt";
    let task = relay.send(after(&events.seen[0]["task"], &bash(nest))).await;
    assert_eq!(changed_files(&relay, &task).await, ["b.txt", "full", "old"]);
    assert_contains(
        &task["metadata"]["notDelivered"][0],
        "nested repositories or submodules: full, lib",
    );
    assert_contains(&task["metadata"]["notDelivered"][1], "only moved: old");
    assert_contains(&task["metadata"]["notDelivered"][2], "'empty/' does not have a commit");
    assert_eq!(
        (&task["metadata"]["repo"]["submodules"], &task["metadata"]["repo"]["lfsFiles"]),
        (&json!(2), &json!(1))
    );
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn in_the_plugin_style_each_turn_replaces_it() {
    let relay = with_local_repo(Setup::attached())
        .0
        .set("a2a.style", "plugin")
        .set("agent.repo", "app")
        .start();
    let first = relay.send(message(&write("b.txt", "beta"))).await;
    let second = relay.send(to(&first, write("c.txt", "gamma"))).await;
    assert_eq!(items(&second["artifacts"]).len(), 1);
    assert_eq!(changed_files(&relay, &second).await, ["b.txt", "c.txt"]);
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn what_was_committed_against_the_repositorys_own_rules_is_kept() {
    let (setup, origin) = with_local_repo(Setup::attached());
    commit(&origin.join("vendor/x"), &[("x.txt", "x")]);
    commit(&origin, &[("run [\"é\"].bat", "one\r\n"), ("lib/a.jar", "jar")]);
    write_file(&origin, ".gitignore", "*.jar\nvendor/\n");
    write_file(&origin, ".gitattributes", "*.bat text eol=crlf\n");
    git(&origin, "add .gitignore .gitattributes");
    git(&origin, "commit --quiet -m rules");
    let relay = setup.start();
    let first = relay.send(with_repo(&bash("touch *.bat"), "app")).await;
    assert_eq!(diff_of(&first)["metadata"]["filesChanged"], 0);
    let task = relay.send(after(&first, &bash("git mv lib libs; touch b.jar"))).await;
    assert_eq!(
        (changed_files(&relay, &task).await, task["metadata"].get("notDelivered")),
        (vec!["libs/a.jar".into()], None)
    );
}
