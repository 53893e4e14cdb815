//! Tokens of a real provider, npm's `oidc-provider`.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::*;

const AUDIENCE: &str = "https://relay.example";

impl OidcProvider {
    fn settings(&self) -> String {
        format!(
            "[auth.oidc]\nissuer = '{}'\naudience = '{AUDIENCE}'\nclient_id = 'console'\nscopes = ['openid']\n\
             allow_unsandboxed = true\nroles = [{{ claim = 'groups', value = 'staff' }}, \
             {{ claim = 'groups', value = 'ops', role = 'admin' }}]\n",
            self.url
        )
    }

    async fn sign_in(&self, relay: &Relay, name: &str) -> A2a {
        holding(relay, &self.token(name, AUDIENCE).await)
    }

    async fn control(&self, action: &str, body: Value) -> Value {
        http()
            .post(format!("{}/test/{action}", self.url))
            .json(&body)
            .send()
            .await
            .unwrap()
            .json()
            .await
            .unwrap()
    }
}

async fn status(client: &A2a) -> u16 {
    client.fetch("/usage").await.status().as_u16()
}

#[tokio::test]
#[ignore = "needs Node.js; scripts/test-all runs it"]
async fn an_issuers_token_is_a_caller_on_every_surface_beside_static_tokens() {
    let provider = OidcProvider::start();
    let budgets = "budget.tokens_per_day = 100000\nbudgets.root.tokens_per_day = 0\n";
    let second = "{ claim = 'groups', value = 'reviewers', agents = ['second'] }, { claim = 'groups', value = 'ops'";
    let settings =
        provider.settings().replace("{ claim = 'groups', value = 'ops'", second) + budgets;
    let relay = Setup::launching()
        .with_second_agent()
        .config(&(settings + &token("ann", "") + &admin_token()))
        .start();
    let ann = provider.sign_in(&relay, "ann").await;
    let task = ann.send(message("hello")).await;
    assert_eq!(answer(&task), "echo: hello");
    assert_eq!(json_at(&ann, &format!("/a2a/rest/tasks/{}", text(&task["id"]))).await, task);
    assert_eq!(ann.socket().await.follow(text(&task["contextId"])).await["type"], "snapshot");
    assert_eq!(ann.console("tasks", json!({})).await["value"]["tasks"][0]["owner"], "oidc:ann");
    assert_eq!(
        relay.caller("ann").listed(json!({})).await.1,
        0,
        "the static token of that name is someone else"
    );
    let usage = json_at(&ann, "/usage").await;
    assert_eq!(
        (&usage["rows"][0]["caller"], &usage["you"]["budgets"][0]["limit"]),
        (&json!("oidc:ann"), &json!(100000.0))
    );

    let (bob, root) =
        (provider.sign_in(&relay, "bob").await, provider.sign_in(&relay, "root").await);
    assert_eq!(bob.post("ListTasks", json!({})).await.status(), 403);
    assert_eq!(bob.agent("second").listed(json!({})).await.1, 0);
    assert_eq!(ann.fetch("/admin/usage").await.status(), 403);
    assert_eq!(root.console("tasks", json!({})).await["value"]["tasks"][0]["id"], task["id"]);
    assert_eq!(root.post("SendMessage", json!({"message": message("no")})).await.status(), 429);
    assert_eq!(status(&provider.sign_in(&relay, "stranger").await).await, 403);
    assert_eq!(audited(&relay, "caller=oidc:stranger").await[0]["action"], "access-refusal");

    let discovery = json!(format!("{}/.well-known/openid-configuration", provider.url));
    let card = json_at(&relay.version(None), "/.well-known/agent-card.json").await;
    let scheme = &card["securitySchemes"]["oidc"];
    assert_eq!(
        [&scheme["openIdConnectUrl"], &scheme["openIdConnectSecurityScheme"]["openIdConnectUrl"]],
        [&discovery; 2]
    );
    assert_eq!(card["security"], json!([{"bearer": []}, {"oidc": []}]));
    assert_contains(relay.run(&["doctor"]).1, "ok    OIDC issuer: it publishes 2 key(s)");
}

#[tokio::test]
#[ignore = "needs Node.js; scripts/test-all runs it"]
async fn a_token_that_fails_any_check_gets_401_and_oidc_alone_is_no_open_relay() {
    let (provider, other) = (OidcProvider::start(), OidcProvider::start());
    let relay =
        Setup::without_dsh().config(&provider.settings()).set("server.host", "0.0.0.0").start();
    let refused = relay.fetch("/usage").await;
    let metadata = format!("{}/.well-known/oauth-protected-resource", relay.url);
    assert_eq!(refused.status(), 401);
    assert_contains(
        refused.headers()["www-authenticate"].to_str().unwrap(),
        &format!("resource_metadata=\"{metadata}\""),
    );
    let described = json_at(&relay, "/.well-known/oauth-protected-resource/mcp").await;
    assert_eq!(
        (&described["resource"], &described["authorization_servers"]),
        (&json!(format!("{}/mcp", relay.url)), &json!([provider.url]))
    );

    let good = provider.token("ann", AUDIENCE).await;
    let [_, payload, signature] = good.split('.').collect::<Vec<_>>()[..] else { panic!("{good}") };
    let claims: Value = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(payload).unwrap()).unwrap();
    let changed = |name: &str, value: Value| {
        let mut claims = claims.clone();
        claims[name] = value;
        claims
    };
    let signed =
        async |claims| text(&provider.control("sign", json!({"claims": claims})).await).to_owned();
    let part = |json: Value| URL_SAFE_NO_PAD.encode(json.to_string());
    let keys =
        http().get(format!("{}/jwks", provider.url)).send().await.unwrap().bytes().await.unwrap();
    let now = claims["iat"].as_i64().unwrap();
    let cases = [
        (signed(changed("exp", json!(now - 1))).await, "has expired"),
        (signed(changed("exp", json!(null))).await, "does not say when"),
        (signed(changed("nbf", json!(now + 300))).await, "not valid yet"),
        (format!("{}.{payload}.", part(json!({"alg": "none"}))), "not a JWT that is signed"),
        (format!("{}.{payload}.", part(json!({"alg": "RS256"}))), "not signed with one of"),
        (
            text(&provider.control("sign", json!({"claims": claims, "isForged": true})).await)
                .to_owned(),
            "not signed with one of",
        ),
        (
            format!(
                "{}.{}.{signature}",
                good.split('.').next().unwrap(),
                part(changed("groups", json!(["ops"])))
            ),
            "not signed with one of",
        ),
        (
            jsonwebtoken::encode(
                &Default::default(),
                &claims,
                &jsonwebtoken::EncodingKey::from_secret(&keys).unwrap(),
            )
            .unwrap(),
            "not a JWT that is signed",
        ),
        (provider.token("ann", "https://other.example").await, "not for auth.oidc.audience"),
        (signed(changed("aud", json!("console"))).await, "not for auth.oidc.audience"),
        (other.token("ann", AUDIENCE).await, "not from auth.oidc.issuer"),
        (signed(changed("iss", json!(other.url))).await, "not from auth.oidc.issuer"),
        (signed(changed("sub", json!(""))).await, "auth.oidc.name_claim"),
    ];
    for (token, cause) in &cases {
        let response = holding(&relay, token).fetch("/usage").await;
        assert_eq!(response.status(), 401, "{cause}");
        assert_contains(response.text().await.unwrap(), cause);
    }
    assert_eq!(
        holding(&relay, &cases[0].0)
            .dial("", &[("sec-websocket-protocol", &cases[0].0)])
            .await
            .err(),
        Some(401)
    );
    for token in [good.clone(), signed(changed("aud", json!(["another", AUDIENCE]))).await] {
        assert_eq!(status(&holding(&relay, &token)).await, 200);
    }
    let log =
        json_at(&provider.sign_in(&relay, "root").await, "/admin/audit?action=sign-in-failure")
            .await;
    assert_eq!(items(&log["entries"]).len(), cases.len() + 1);
    assert!(!format!("{log}{}", relay.log()).contains(&payload[..40]));

    relay.reload("").await;
    assert_eq!(status(&relay).await, 401);
}

#[tokio::test]
#[ignore = "needs Node.js; scripts/test-all runs it"]
async fn the_keys_follow_a_rotation_and_outlast_an_outage_and_a_socket_ends_with_its_token() {
    let provider = OidcProvider::start();
    provider.control("set", json!({"isDown": true})).await;
    let mut relay = Setup::without_dsh().config(&provider.settings()).start();
    let claims = json!({"iss": provider.url, "aud": AUDIENCE, "sub": "ann", "groups": ["staff"], "exp": 4e9});
    let old = holding(&relay, text(&provider.control("sign", json!({"claims": claims})).await));
    assert_eq!(status(&old).await, 503, "no key has ever been read");
    assert_contains(relay.run(&["doctor"]).1, "FAIL  OIDC issuer");
    provider.control("set", json!({"isDown": false})).await;
    assert_eq!(status(&old).await, 200);

    provider.control("rotate", json!({"alg": "ES256"})).await;
    let new = provider.sign_in(&relay, "ann").await;
    assert_eq!((status(&new).await, status(&old).await), (200, 401));
    let reads = async || provider.control("set", json!({})).await.as_u64().unwrap();
    let before = reads().await;
    assert_eq!(futures_util::future::join_all((0..50).map(|_| status(&new))).await, [200; 50]);
    assert_eq!(reads().await, before);
    assert_eq!(futures_util::future::join_all((0..50).map(|_| status(&old))).await, [401; 50]);
    assert!(reads().await < before + 10);

    provider.control("set", json!({"seconds": 4})).await;
    let brief = provider.sign_in(&relay, "ann").await;
    let mut socket = brief.socket().await;
    provider.control("set", json!({"isDown": true})).await;
    assert_eq!(socket.closure().await.0, 1008);
    assert_eq!((status(&brief).await, status(&old).await, status(&new).await), (401, 401, 200));
    relay.kill();
    relay.start_again();
    assert_eq!(status(&holding(&relay, new.token.as_ref().unwrap())).await, 200);
}

#[tokio::test]
#[ignore = "needs Node.js and Chromium; scripts/test-all runs it"]
async fn the_console_signs_in_at_the_issuer() {
    let provider = OidcProvider::start();
    let settings = provider.settings() + "[[agent.rules]]\ncommand = 'echo'\ndecision = 'ask'\n";
    let relay =
        Setup::launching().config(&settings).set("server.port", &provider.relay_port).start();
    let mut node = scenarios("oidc", &relay);
    node.env("ISSUER", &provider.url);
    run_controlled(node, async |_| unreachable!()).await;
}
