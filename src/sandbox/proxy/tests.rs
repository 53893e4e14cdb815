//! Each proxy on a port of the host, before servers that say what they were sent.

use std::sync::Mutex;

use futures_util::StreamExt;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::{Method, Response, StatusCode};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;
use crate::config::{Agent, McpServer, Provider, Providers};
use crate::ids::CallerId;
use crate::secret::Secret;
use crate::testing::{Stores, soon};

const KEY: &str = "the-real-key";

pub fn account() -> Account {
    Account {
        namespace: Namespace::default(),
        metrics: Arc::default(),
        records: None,
        capture: None,
    }
}

/// Returns its address.
fn server(
    answer: impl AsyncFn(Request<Incoming>, &Connection) -> Result<Reply, Refusal> + 'static,
) -> String {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, answer) = (listener.local_addr().unwrap().to_string(), Rc::new(answer));
    actix::spawn(async move {
        let serve = |stream, connection| {
            let answer = answer.clone();
            async move { http(stream, |request| answer(request, &connection)).await }
        };
        accept(listener, &Arc::new(Semaphore::new(9)), &CancellationToken::new(), serve).await
    });
    address
}

type Seen = Arc<Mutex<Vec<String>>>;

/// It answers with the request's head, under the status in its `user-agent`. Each upload gets the next id.
fn echo() -> (String, Seen) {
    let seen = Seen::default();
    let log = seen.clone();
    let address = server(async move |request, _| {
        let head = format!("{} {} {:?}", request.method(), request.uri(), request.headers());
        log.lock().unwrap().push(head.clone());
        let mut reply = reply::json(
            json!({ "id": format!("file-{}", log.lock().unwrap().len()), "head": head })
                .to_string(),
        );
        let status = request
            .headers()
            .get("user-agent")
            .map(|it| StatusCode::from_bytes(it.as_bytes()).unwrap());
        *reply.status_mut() = status.unwrap_or_default();
        Ok(reply)
    });
    (address, seen)
}

fn model_proxy(
    stores: &Stores,
    owner: &str,
    upstream: &str,
    (agent, providers): (&Agent, &Providers),
) -> String {
    let variable = |name: &str| match name {
        "DEEPSEEK_BASE_URL" => Some(format!("http://{upstream}")),
        "DEEPSEEK_API_KEY" | "OWN_KEY" => Some(KEY.to_owned()),
        _ => None,
    };
    let routes = Routes::new(agent, providers, &variable).unwrap();
    assert!(!format!("{:?}", routes.environment()).contains(KEY));
    let namespace = Namespace { owner: CallerId::from_stored(owner), ..Namespace::default() };
    let uploads = Uploads { db: stores.db.clone(), namespace: namespace.clone() };
    let records =
        Some(Records { uploads, ledger: stores.ledger.clone(), audit: stores.audit.clone() });
    let proxy =
        ModelProxy::new(routes, Account { namespace, records, ..account() }, Meter::default());
    server(async move |request, _| proxy.answer(request).await)
}

fn deepseek_proxy(stores: &Stores, owner: &str, upstream: &str) -> String {
    model_proxy(stores, owner, upstream, (&Agent::default(), &Providers::new()))
}

/// Returns the status line and all after it.
async fn raw(address: &str, line: &str, headers: &str, body: &str) -> String {
    let mut stream = TcpStream::connect(address).await.unwrap();
    let length = body.len();
    let request = format!(
        "{line} HTTP/1.1\r\nhost: other\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n{body}"
    );
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut reply = String::new();
    soon(stream.read_to_string(&mut reply)).await.unwrap();
    reply.strip_prefix("HTTP/1.1 ").unwrap().to_owned()
}

#[actix::test]
async fn the_key_goes_with_the_calls_that_dsh_needs_and_never_comes_back() {
    let (stores, (upstream, seen)) = (Stores::open().await, echo());
    let proxy = deepseek_proxy(&stores, "ann", &upstream);
    let own = "x-api-key: mine\r\nauthorization: mine\r\nx-http-method-override: mine\r\nanthropic-beta: b\r\n";
    assert!(raw(&proxy, "POST /deepseek/v1/messages?mine", own, "{}").await.starts_with("200"));
    let head = seen.lock().unwrap()[0].clone();
    assert!(
        head.starts_with("POST /v1/messages {") && head.contains(KEY) && head.contains("beta"),
        "{head}"
    );
    assert!(!head.contains("mine"), "{head}");

    for line in [
        "GET /deepseek/v1/messages",
        "POST /deepseek/v1/messages/batches",
        "POST /deepseek/v1/messages/../../user/balance",
        "PUT /deepseek/v1/files",
        "POST /deepseek/v1/files/a",
        "POST /providers/other/address/responses",
    ] {
        assert!(raw(&proxy, line, "", "").await.starts_with("403"), "{line}");
    }
    assert_eq!(seen.lock().unwrap().len(), 1);

    let refused = raw(&proxy, "POST /deepseek/v1/messages", "user-agent: 401\r\n", "{}").await;
    assert!(
        refused.starts_with("401") && refused.contains("[secret]") && !refused.contains(KEY),
        "{refused}"
    );
}

#[test]
fn deepseeks_search_gets_no_key_that_is_for_another_server() {
    let has_search = |base: Option<&str>| {
        let variable = |name: &str| base.filter(|_| name == "DEEPSEEK_BASE_URL").map(str::to_owned);
        let routes = Routes::new(&Agent::default(), &Providers::new(), &variable).unwrap();
        ["/search/messages", "/tools/search"].map(|path| routes.find(&Method::POST, path).is_some())
    };
    assert_eq!((has_search(None), has_search(Some("http://127.0.0.1:9"))), ([true; 2], [false; 2]));
}

#[actix::test]
async fn an_agent_reaches_only_its_own_provider_and_its_servers_get_their_headers() {
    let (stores, (upstream, seen)) = (Stores::open().await, echo());
    let provider = Provider {
        base_url: format!("http://{upstream}/v1/?version=2"),
        api_key_env: "OWN_KEY".into(),
        ..Provider::default()
    };
    let providers = Providers::from([("own".into(), provider.clone()), ("other".into(), provider)]);
    let headers = [("x-token".to_owned(), Secret::new("the-servers-token"))].into();
    let server = McpServer {
        name: "docs".into(),
        url: Secret::new(format!("http://{upstream}/mcp")),
        headers,
        ..McpServer::default()
    };
    let agent = Agent { provider: "own".into(), mcp_servers: vec![server], ..Agent::default() };
    let proxy = model_proxy(&stores, "ann", &upstream, (&agent, &providers));
    for (line, status) in [
        ("POST /providers/own/address/chat/completions", "200"),
        ("DELETE /mcp/docs", "200"),
        ("POST /providers/own/address/responses", "403"),
        ("POST /providers/other/address/chat/completions", "403"),
        ("POST /deepseek/v1/messages", "403"),
        ("GET /mcp/docs/other", "403"),
    ] {
        assert!(raw(&proxy, line, "", "").await.starts_with(status), "{line}");
    }
    let [model, mcp] = &seen.lock().unwrap()[..] else { panic!("other calls came") };
    assert!(
        model.starts_with("POST /v1/chat/completions?version=2 ")
            && model.contains(&format!("Bearer {KEY}"))
    );
    assert!(
        mcp.starts_with("DELETE /mcp ") && mcp.contains("the-servers-token") && !mcp.contains(KEY)
    );
}

#[actix::test]
async fn a_reply_is_passed_on_before_it_has_ended() {
    let endless = server(async |_, _| {
        let first = futures_util::stream::iter([Ok(Frame::data(Bytes::from("data: first")))]);
        Ok(Response::new(BodyExt::boxed_unsync(StreamBody::new(
            first.chain(futures_util::stream::pending()),
        ))))
    });
    let stores = Stores::open().await;
    let url = format!("http://{}/deepseek/v1/messages", deepseek_proxy(&stores, "ann", &endless));
    let mut response =
        reqwest::Client::builder().no_proxy().build().unwrap().post(url).send().await.unwrap();
    assert_eq!(soon(response.chunk()).await.unwrap().unwrap(), "data: first");
}

#[actix::test]
async fn a_caller_can_list_fetch_use_and_delete_only_their_own_uploads() {
    let (stores, (upstream, seen)) = (Stores::open().await, echo());
    let [ann, bob] = ["ann", "bob"].map(|owner| deepseek_proxy(&stores, owner, &upstream));
    for proxy in [&ann, &bob, &ann] {
        raw(proxy, "POST /deepseek/v1/files", "", "a form").await;
    }
    let listed = async |proxy: &str, query: &str| {
        let reply = raw(proxy, &format!("GET /deepseek/v1/files{query}"), "", "").await;
        let page: Value = serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap();
        json!([
            page["data"].as_array().unwrap().iter().map(|it| &it["id"]).collect::<Vec<_>>(),
            page["has_more"]
        ])
    };
    assert_eq!(listed(&bob, "").await, json!([["file-2"], false]));
    assert_eq!(listed(&ann, "?limit=1").await, json!([["file-1"], true]));
    assert_eq!(listed(&ann, "?after_id=file-1").await, json!([["file-3"], false]));

    let image = |key: &str| {
        format!(r#"{{"messages":[{{"content":[{{"source":{{"{key}":"file-1"}}}}]}}]}}"#)
    };
    let calls = [
        ("GET /deepseek/v1/files/file-1", String::new()),
        ("GET /deepseek/v1/files/file%2d1", String::new()),
        ("POST /deepseek/v1/messages", image("file_id")),
        ("POST /deepseek/v1/messages", image("file\\u005fid")),
        ("DELETE /deepseek/v1/files/file-1", String::new()),
    ];
    for (line, body) in
        calls.iter().chain([&("GET /deepseek/v1/files/file-2/../file-1", String::new())])
    {
        assert!(raw(&bob, line, "", body).await.starts_with("404"), "{line} {body}");
    }
    assert_eq!(seen.lock().unwrap().len(), 3);
    for (line, body) in &calls {
        assert!(raw(&ann, line, "", body).await.starts_with("200"), "{line} {body}");
    }
    assert_eq!(listed(&ann, "").await, json!([["file-3"], false]));
    let of_a_tool = r#"{"messages":[{"content":[{"input":{"file_id":"a document"}}]}]}"#;
    assert!(raw(&bob, "POST /deepseek/v1/messages", "", of_a_tool).await.starts_with("200"));
}

fn egress_proxy(allowed: &[&str], upstream: Matcher) -> String {
    let allowed = allowed.iter().map(|rule| (*rule).to_owned().try_into().unwrap()).collect();
    let egress = Egress::new(allowed, upstream, account());
    server(async move |request, connection| egress.answer(request, connection).await)
}

/// Asks for a tunnel, and sends one request through it.
async fn through_tunnel(proxy: &str, authority: &str) -> String {
    let mut stream = TcpStream::connect(proxy).await.unwrap();
    stream.write_all(format!("CONNECT {authority} HTTP/1.1\r\n\r\n").as_bytes()).await.unwrap();
    let mut reply = Vec::new();
    while !reply.ends_with(b"\r\n\r\n") {
        reply.push(soon(stream.read_u8()).await.unwrap());
    }
    if reply.starts_with(b"HTTP/1.1 200") {
        stream.write_all(b"GET /inside HTTP/1.1\r\nconnection: close\r\n\r\n").await.unwrap();
        soon(stream.read_to_end(&mut reply)).await.unwrap();
    }
    String::from_utf8(reply).unwrap()
}

#[actix::test]
async fn only_listed_hosts_are_reached_and_a_private_one_only_by_its_address_and_port() {
    let ((listed, _), (private, seen)) = (echo(), echo());
    let by_name = |address: &str| address.replace("127.0.0.1", "localhost");
    let proxy = egress_proxy(
        &[&listed, &by_name(&listed), &by_name(&private)],
        Matcher::builder().build_lossy(),
    );
    for host in [&listed, &by_name(&listed)] {
        let reply =
            raw(&proxy, &format!("GET http://me:pw@{host}/a?b"), "proxy-authorization: x\r\n", "")
                .await;
        assert!(
            reply.contains("GET /a?b {")
                && reply.contains(host)
                && !reply.contains("proxy-")
                && !reply.contains("other"),
            "{reply}"
        );
        assert!(through_tunnel(&proxy, host).await.contains("GET /inside"));
    }
    let advice = format!("add \"{private}\" to sandbox.allow_hosts");
    for host in [&private, &by_name(&private)] {
        for reply in [
            raw(&proxy, &format!("GET http://{host}/"), "", "").await,
            through_tunnel(&proxy, host).await,
        ] {
            let status = reply.lines().next().unwrap();
            assert!(
                status.contains("403") && (status.contains(&advice) || status.contains("[::1]")),
                "{reply}"
            );
        }
    }
    assert!(seen.lock().unwrap().is_empty());
    assert!(raw(&proxy, "GET /", "", "").await.starts_with("400"));
}

#[actix::test]
async fn the_hosts_own_proxy_is_used_for_all_but_loopback() {
    let ((local, _), seen) = (echo(), Seen::default());
    let log = seen.clone();
    let upstream = server(async move |mut request, connection| {
        let login = request.headers()["proxy-authorization"].to_str().unwrap();
        log.lock().unwrap().push(format!("{} {} {login}", request.method(), request.uri()));
        let tunnel = hyper::upgrade::on(&mut request);
        connection.spawn(async {
            let mut tunnel = TokioIo::new(tunnel.await.ok()?);
            let _ = tunnel.read(&mut [0; 100]).await;
            tunnel.write_all(b"from the far end").await.ok()
        });
        Ok(Response::new(reply::whole("")))
    });
    // An address for documentation, which leads nowhere.
    let far = "192.0.2.1:81";
    let proxy = egress_proxy(
        &[far, &local],
        Matcher::builder().all(format!("http://me:pw@{upstream}")).build_lossy(),
    );
    assert!(raw(&proxy, &format!("GET http://{far}/a"), "", "").await.starts_with("200"));
    assert!(through_tunnel(&proxy, far).await.ends_with("from the far end"));
    assert!(through_tunnel(&proxy, &local).await.contains("GET /inside"));
    let expected =
        [format!("GET http://{far}/a Basic bWU6cHc="), format!("CONNECT {far} Basic bWU6cHc=")];
    assert_eq!(*seen.lock().unwrap(), expected);
}
