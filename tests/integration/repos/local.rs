//! `send --repo DIR --diff FILE`

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::*;

fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    files_below(folder).into_iter().map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn the_tree_goes_as_it_is_and_the_repository_stays_as_it_was() {
    let (relay, folder) = (Setup::attached().set("limits.body_bytes", "100000").start(), scratch());
    let repo = folder.path().join("my repo: é");
    let files =
        [("a.txt", "alpha\n"), ("gone", "g"), ("sub/w.bat", "one\r\n"), (".gitignore", "*.log\n")];
    let older = commit(&repo, &[(".gitattributes", "*.bat eol=crlf\n")]);
    commit(&repo, &files);
    git(&repo, "checkout --quiet -b work");
    git(&repo, "config core.splitIndex true");
    write_file(&repo, "staged", "s");
    git(&repo, "add staged");
    write_file(&repo, "a.txt", "edited\n");
    write_file(&repo, "untracked", noise(1_000_000));
    write_file(&repo, "secret.log", "ignored");
    fs::remove_file(repo.join("gone")).unwrap();
    let before = contents(&repo);

    let look =
        "echo $(ls) $(git branch --show-current) $(git rev-list --count HEAD) $(cat a.txt) > seen";
    let edit = bash(&format!(r"{look}; echo more >> a.txt; printf 'two\r\n' >> sub/w.bat"));
    let prompt = format!("{edit}\n{}", tool("present", json!({"files": [{"path": "staged"}]})));
    let (code, notes) =
        send_in(&relay, &repo.join("sub"), &["--repo", ".", "--diff", "../../fix.patch", &prompt]);
    assert_eq!(code, 0, "{notes}");
    assert!(contents(&repo) == before);
    git(&repo, "apply ../fix.patch");
    let read = |name| fs::read_to_string(repo.join(name)).unwrap();
    let expected =
        ["a.txt staged sub untracked work 3 edited\n", "edited\nmore\n", "one\r\ntwo\r\n"];
    assert_eq!(["seen", "a.txt", "sub/w.bat"].map(read), expected);

    let (code, notes) = send_in(
        &relay,
        folder.path(),
        &["--repo", "my repo: é", "--ref", &older, "--diff", "fix.patch", "hi"],
    );
    assert_eq!((code, fs::read(folder.path().join("fix.patch")).unwrap()), (3, vec![]), "{notes}");
    assert_contains(&notes, &format!("Checking out {older}"));
    assert_contains(&notes, "Nothing has changed");
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn also_from_a_shallow_or_partial_clone_a_worktree_and_a_repository_without_commits() {
    let (relay, folder) = (Setup::attached().start(), scratch());
    let origin = folder.path().join("origin");
    commit(&origin, &[("a.txt", "old\n")]);
    commit(&origin, &[("a.txt", "alpha\n")]);
    git(&origin, "config uploadpack.allowFilter true");
    for (name, flag) in [("shallow", "--depth=1"), ("partial", "--filter=blob:none")] {
        git(folder.path(), &format!("clone --quiet {flag} file://{} {name}", origin.display()));
    }
    git(&origin, "worktree add --quiet --detach ../worktree");
    git(folder.path(), "init --quiet new");
    write_file(folder.path(), "new/a.txt", "alpha\n");
    for name in ["shallow", "partial", "worktree", "new"] {
        let repo = folder.path().join(name);
        let (code, notes) = send_in(
            &relay,
            &repo,
            &["--repo", ".", "--diff", "fix.patch", &bash("echo more >> a.txt")],
        );
        assert_eq!(code, 0, "{name}: {notes}");
        git(&repo, "apply fix.patch");
        assert_eq!(fs::read_to_string(repo.join("a.txt")).unwrap(), "alpha\nmore\n");
    }
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn the_exit_code_says_what_became_of_the_patch() {
    let relay = with_local_repo(Setup::attached()).0.start();
    let (folder, outside) = (relay.folder(), tempfile::tempdir().unwrap());
    let patch = || fs::read_to_string(folder.join("p")).unwrap_or_default();
    let (code, notes) = send_in(&relay, folder, &["--repo", "app", &write("b.txt", "beta")]);
    assert_eq!(code, 0);
    assert_contains(fs::read_to_string(folder.join("changes.diff")).unwrap(), "+beta");
    let context = notes.split_once("context: ").unwrap().1.lines().next().unwrap();
    for (more, expected) in
        [(&["@fail 400"][..], 1), (&["--timeout", "3s", "@stream 100000 50"], 124)]
    {
        let (code, notes) =
            send_in(&relay, folder, &[&["--context", context, "--diff", "p"], more].concat());
        assert_eq!(code, expected, "{notes}");
        assert_contains(patch(), "+beta");
    }
    for (arguments, cause) in [
        (&[][..], "its context has no repository"),
        (&["--repo", "app", "--ref", "absent"], "no branch, tag or commit"),
        (&["--repo", "ap"], "which has app"),
        (&["--repo", "origin", "--ref=--all"], "there is no commit"),
        (&["--repo", outside.path().to_str().unwrap()], "not a git repository"),
    ] {
        let (code, notes) = send_in(&relay, folder, &[arguments, &["--diff", "p", "hi"]].concat());
        assert_contains(&notes, cause);
        assert_eq!((code, patch()), (1, String::new()));
    }
}
