//! Ordinary work inside a sandbox, and the proxies that it goes through.

use std::process::Command;

use actix_web::HttpResponse;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::*;

/// A package index with the one package `greeting`.
fn index(ip: &str) -> Site {
    let make = r#"
import io, sys, zipfile
wheel, info = io.BytesIO(), "greeting-1.0.dist-info/"
with zipfile.ZipFile(wheel, "w") as archive:
    archive.writestr("greeting.py", "print('from the package')")
    archive.writestr(info + "METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
    archive.writestr(info + "WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    archive.writestr(info + "RECORD", "")
sys.stdout.buffer.write(wheel.getvalue())
"#;
    let wheel = Command::new("python3").args(["-c", make]).output().unwrap().stdout;
    Site::on(ip, move |request, _| match request.path() {
        "/greeting/" => HttpResponse::Ok()
            .content_type("text/html")
            .body("<a href='/greeting-1.0-py3-none-any.whl'>greeting-1.0-py3-none-any.whl</a>"),
        _ => HttpResponse::Ok().body(wheel.clone()),
    })
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn git_python_and_a_compiler_work_and_pip_reaches_only_an_allowed_index() {
    // Programs go to 127.0.0.1 directly, and ask the proxy for any other address.
    let [allowed, allowed_by_proxy, refused, refused_by_proxy] = ["127.0.0.1", "127.0.0.2"]
        .repeat(2)
        .into_iter()
        .map(index)
        .collect::<Vec<_>>()
        .try_into()
        .ok()
        .unwrap();
    let hosts = format!("['{}', '{}']", allowed.address, allowed_by_proxy.address);
    let relay = Setup::sandboxed().set("agent.sandbox.allow_hosts", &hosts).start();
    // Without an approval, so inside dsh's own sandbox too.
    let run = async |command: &str| {
        answer(
            &relay
                .send(message(&tool("bash", json!({"command": command, "description": "d"}))))
                .await,
        )
    };

    let build = "git init -q . 2>/dev/null && echo 'int main() { return 42; }' >a.c && git add a.c \
        && git commit -qm first && git log --format='%an: %s'; cc a.c && ./a.out; echo $?; \
        python3 -c 'import getpass, ssl; print(getpass.getuser(), ssl.create_default_context().cert_store_stats()[\"x509\"] > 0)'";
    assert_eq!(run(build).await.trim(), "tool said: agent: first\n42\nagent True");

    let install = |index: &Site| {
        let pip = "pip install --disable-pip-version-check --no-cache-dir --retries 0 -vv --target . greeting";
        format!(
            "python3 -m {pip} -i http://{0}/ 2>&1 | grep -E 'allow_hosts|refused' | head -1; python3 -c 'import greeting' 2>/dev/null; true",
            index.address
        )
    };
    for index in [&allowed, &allowed_by_proxy] {
        assert_contains(run(&install(index)).await, "from the package");
    }
    let advice = format!("add \"{}\" to sandbox.allow_hosts", refused_by_proxy.address);
    for (index, why) in [(&refused, "Connection refused"), (&refused_by_proxy, &advice)] {
        assert_contains(run(&install(index)).await, why);
        assert_eq!(index.requests(), [""; 0]);
    }
    assert_contains(relay.log(), &advice);
    let tunnel = |index: &Site| format!("curl -sSp http://{}/greeting/ 2>&1", index.address);
    assert_contains(run(&tunnel(&allowed_by_proxy)).await, "greeting-1.0");
    assert_contains(run(&tunnel(&refused_by_proxy)).await, "403");

    let url = format!("http://{}", allowed_by_proxy.address);
    run(&format!("git ls-remote {url}/repo.git; npm view --cache /tmp/npm --fetch-retries 0 --registry {url} package")).await;
    for path in ["GET /repo.git/info/refs", "GET /package "] {
        assert_contains(allowed_by_proxy.requests().concat(), path);
    }
    let fetch = tool("web_fetch", json!({"url": "http://unlisted.test/"}));
    assert_contains(answer(&relay.send(message(&fetch)).await), "sandbox.allow_hosts");
}

fn mcp_server() -> Site {
    Site::on("127.0.0.1", |_, body| {
        let request: Value = serde_json::from_slice(body).unwrap_or_default();
        let result = match request["method"].as_str() {
            None => return HttpResponse::MethodNotAllowed().finish(),
            Some("initialize") => json!({"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": {"name": "t", "version": "1"}}),
            Some("tools/list") => json!({"tools": [{"name": "lookup", "inputSchema": {"type": "object"}}]}),
            Some("tools/call") => json!({"content": [{"type": "text", "text": "remote-word"}]}),
            Some(_) if request.get("id").is_none() => return HttpResponse::Accepted().finish(),
            Some(_) => return HttpResponse::Ok().json(json!({"jsonrpc": "2.0", "id": request["id"], "error": {"code": -32601, "message": "no"}})),
        };
        HttpResponse::Ok().json(json!({"jsonrpc": "2.0", "id": request["id"], "result": result}))
    })
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn a_provider_and_mcp_servers_work_with_secrets_that_the_sandbox_does_not_have() {
    let (model, remote) = (Recorder::start(), mcp_server());
    let local = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mcp/server.py");
    let config = format!(
        "[providers.own]\napi = 'anthropic'\nbase_url = '{}'\napi_key_env = 'OWN_KEY'\nmodels = ['small']\n\
         [[agents]]\nid = 'a'\nprovider = 'own'\nsandbox.read_only = ['{local}']\nmcp_servers = [\n\
         {{ name = 'remote', url = 'http://{}/canary-path', headers.authorization = 'Bearer canary-header' }},\n\
         {{ name = 'local', command = 'python3', args = ['{local}', 'lookup'], env.WORD = 'local-word' }}]",
        model.url, remote.address
    );
    let relay = Setup::launching().config(&config).env("OWN_KEY", "canary-key").start();
    let agent = relay.agent("a");
    let calls = ["remote", "local"].map(|name| tool(&format!("mcp__{name}__lookup"), json!({})));
    assert_eq!(
        answer(&agent.send(message(&calls.join("\n"))).await),
        "tool said: remote-word | local-word"
    );
    assert!(
        remote
            .requests()
            .iter()
            .all(|it| it.contains(" /canary-path ") && it.contains("canary-header"))
    );
    assert!(model.calls_with("").iter().all(|call| call.key == "canary-key"));

    let search =
        "cat /sandbox/worker/* /proc/[0-9]*/environ 2>/dev/null | grep -ac 'canary-[a-z]'; true";
    assert_eq!(agent.shell(search).await.trim(), "tool said: 0");
    let tokens = async |kind| {
        let usage: Value = relay.fetch("/usage").await.json().await.unwrap();
        usage["rows"][0][format!("{kind}Tokens")].as_f64().unwrap()
    };
    let calls = || model.calls_with("").len() as f64;
    eventually("each call is counted", async || {
        [tokens("input").await, tokens("output").await] == [100.0 * calls(), 7.0 * calls()]
    })
    .await;
    assert!(!relay.log().contains("WARN"), "{}", relay.log());
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn dsh_uploads_an_image_through_the_proxy_and_it_is_noted_as_its_callers() {
    let provider = Site::on("127.0.0.1", |request, body| match request.path() {
        "/v1/files" => {
            let size = include_bytes!("../../fixtures/images/dot.png").len();
            HttpResponse::Ok().json(json!({"id": "file-of-ann", "type": "file", "mime_type": "image/png", "size_bytes": size, "created_at": "2100-01-01T00:00:00Z", "filename": "a.png"}))
        }
        _ => {
            let message = format!(
                "by id: {}",
                String::from_utf8_lossy(body).contains(r#""file_id":"file-of-ann""#)
            );
            HttpResponse::BadRequest()
                .json(json!({"type": "error", "error": {"type": "scripted", "message": message}}))
        }
    });
    let relay = Setup::sandboxed()
        .with_tokens()
        .env("DEEPSEEK_BASE_URL", &format!("http://{}", provider.address))
        .start();
    let image = json!({"raw": STANDARD.encode(include_bytes!("../../fixtures/images/dot.png")), "mediaType": "image/png"});
    let task = relay.caller("ann").send(with_parts(json!([{"text": "look"}, image]))).await;
    assert_contains(status_text(&task), "by id: true");
    assert!(provider.requests().iter().all(|request| request.contains("x-api-key=scripted-key")));
    let owners = Database::journal_of(&relay).await.run("SELECT owner, file_id FROM uploads").await;
    assert_eq!(json!(owners), json!([["ann", "file-of-ann"]]));
}
