//! What the API refuses. Foreign names appear only in headers; every request goes to the test's own instance.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use anabranch::http::Token;

use super::{APPEND, COUNTS, Reply, Served, lines, open};
use crate::process::{Process, until};
use crate::sandbox::Sandbox;

const BEARER: &str = "Authorization: Bearer sesame";
const TLS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/product/http/tls");

fn with_token(sandbox: &Sandbox, folder: &str, token: &str) -> Served {
    Served::with(sandbox, folder, |builder| builder.token(Token::new(token).unwrap()))
}

#[test]
fn listening_beyond_loopback_is_refused_without_a_token() {
    let sandbox = Sandbox::new();
    sandbox.run("run --listen 0.0.0.0:0").fails(2, "needs a token");
    sandbox.write("token", " \n");
    sandbox.run("run --listen 127.0.0.1:0 --token-file token").fails(1, "token: a token must be");
}

#[test]
fn only_the_probes_and_the_pages_files_need_no_token() {
    let sandbox = Sandbox::new();
    let served = with_token(&sandbox, "a", "sesame\n");
    let (document, mut open) = (served.send("GET /openapi.json", &[BEARER], "").ok(), Vec::new());
    for (path, operations) in document["paths"].as_object().unwrap() {
        for method in operations.as_object().unwrap().keys() {
            let route =
                format!("{} {}", method.to_uppercase(), path.replace("{file}", "app.js").replace(['{', '}'], ""));
            match served.ask(&route).status {
                200 => open.push(route),
                status => assert_eq!(status, 401, "{route}"),
            }
        }
    }
    assert_eq!(open, ["GET /", "GET /page/app.js", "GET /healthz", "GET /readyz"]);
    for wrong in ["Bearer sesam", "Bearer sesames", "Bearer SESAME", "Basic sesame", "sesame", "Bearer "] {
        served.send("GET /v1/status", &[&format!("Authorization: {wrong}")], "").fails(401, "token");
    }
    assert!(!format!("{:?}", Token::new("sesame")).contains("sesame"));
}

#[test]
fn instances_need_the_token_of_each_other() {
    let sandbox = Sandbox::new();
    let all =
        [("a", "sesame"), ("b", "sesame"), ("c", "other")].map(|(folder, token)| with_token(&sandbox, folder, token));
    let instances = || all[0].send("GET /v1/cluster", &[BEARER], "").ok()["instances"].clone();
    until("all to meet", || instances()[2].is_object());
    assert_eq!([0, 1, 2].map(|at| instances()[at]["reachable"].clone()), [true, true, false]);
    assert_eq!(instances()[2]["error"], "the token is wrong");
}

#[test]
fn another_site_can_neither_change_nor_read_anything() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox, "a");
    let foreign = [
        "Origin: http://other.example",
        "Origin: null",
        "Origin: http://127.0.0.1:1",
        "Host: other.example",
        "Host: localhost.other.example",
        "Host: 127.0.0.1.other.example",
        "Sec-Fetch-Site: cross-site",
        "Sec-Fetch-Site: same-site",
    ];
    for header in foreign {
        for route in ["PUT /v1/topologies/t", "POST /v1/topologies/t/pause", "GET /v1/status", "OPTIONS /v1/status"] {
            let reply = served.send(route, &[header], if route.starts_with("PUT") { COUNTS } else { "" });
            assert!(reply.status == 403 && !reply.head.contains("access-control"), "{route} with {header}: {reply:?}");
        }
    }
    served.send("GET /v1/status", &["Host: other.example", "Origin: http://other.example"], "").fails(403, "Host");
    assert!(served.instance.topologies().is_empty());
    served.send("GET /v1/status", &[&format!("Origin: {}", served.url), "Sec-Fetch-Site: same-origin"], "").ok();
    served.send("GET /v1/status", &["Host: localhost:9", "Origin: http://localhost:9"], "").ok();
    let page = served.send("GET /", &["Sec-Fetch-Site: cross-site"], "");
    assert!(page.status == 200 && page.head.contains("frame-ancestors 'none'"), "a link may open it, but no frame");
}

#[test]
fn no_name_or_path_leaves_the_watched_folder() {
    let sandbox = Sandbox::new();
    sandbox.write("outside.yaml", "untouched");
    sandbox.write("outside.csv", "k\nuntouched\n");
    let served = Served::start(&sandbox, "a");
    for name in ["..%2Foutside", "%2E%2E", "..%5Coutside", "a%00", "%2Foutside"] {
        served.send(&format!("PUT /v1/topologies/{name}"), &[], COUNTS).fails(400, "not a valid name");
        served.ask(&format!("DELETE /v1/topologies/{name}")).fails(400, "not a valid name");
    }
    served.ask("GET /page/../outside.yaml").fails(404, "no such file");
    std::os::unix::fs::symlink("../outside.csv", sandbox.path().join("a/link.csv")).unwrap();
    for path in ["../outside.csv", "link.csv", sandbox.path().join("outside.csv").to_str().unwrap()] {
        let text = format!("{{name: t, tables: {{x: {{file: '{path}', key: value.k}}}}}}");
        served.send("PUT /v1/topologies/t", &[], &text).fails(400, "");
    }
    std::os::unix::fs::symlink("../outside.yaml", sandbox.path().join("a/t.yaml")).unwrap();
    served.send("PUT /v1/topologies/t", &[], COUNTS).ok();
    assert_eq!(std::fs::read_to_string(sandbox.path().join("outside.yaml")).unwrap(), "untouched");
}

#[test]
fn bodies_pages_and_streams_are_bounded() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in").ok();
    let served = Served::start(&sandbox, "a");
    served.send("PUT /v1/topologies/t", &[], &" ".repeat((8 << 20) + 1)).fails(413, "8 MiB");
    served.send("PUT /v1/topologies/t", &[], "{name: t, tables: {s: {topic: in}}}").ok();
    served.send(APPEND, &[], &lines(0..8).replace(":1}", &format!(":\"{}\"}}", "x".repeat(300 << 10)))).ok();
    served.settle();
    let page = served.ask("GET /v1/topologies/t/state/s").ok();
    assert!(page["rows"].as_array().unwrap().len() == 4 && page["cursor"].is_string());

    served.ask("GET /v1/topologies/t/tap?rate=1001").fails(400, "1000");
    let streams: Vec<_> = (0..64).map(|_| served.stream("/v1/events")).collect();
    served.ask("GET /v1/events").fails(429, "64 streams");
    drop(streams);
    until("a free place", || {
        let mut start = [0; 12];
        std::io::Read::read_exact(&mut open(&served.url, "GET /v1/events", &[], ""), &mut start).unwrap();
        start.ends_with(b"200")
    });
}

#[test]
fn a_tap_that_nobody_reads_holds_up_neither_the_flow_nor_a_shutdown() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in").ok();
    let served = Served::start(&sandbox, "a");
    served.send("PUT /v1/topologies/t", &[], COUNTS).ok();
    let _unread = served.stream("/v1/topologies/t/tap?flow=s&rate=1000");
    let wide = lines(0..500).replace('}', &format!(",\"pad\":\"{}\"}}", "x".repeat(10 << 10)));
    (0..4).for_each(|_| drop(served.send(APPEND, &[], &wide).ok()));
    served.settle();
    assert_eq!(served.ask("GET /v1/topologies/t/state/counts?key=499").ok()["rows"][0]["value"]["n"], 4);
    served.stop();
}

#[test]
fn a_read_only_folder_makes_put_fail_with_the_reason() {
    const NOBODY: u32 = 65_534;
    let sandbox = Sandbox::new();
    let (folder, program) = (sandbox.path().join("topologies"), sandbox.path().join("anabranch"));
    std::fs::create_dir(&folder).unwrap();
    std::fs::set_permissions(&folder, Permissions::from_mode(0o555)).unwrap();
    let mut command = sandbox.command(&[]);
    // Permissions do not bind root, and another user may not reach the build directory.
    if rustix::process::geteuid().is_root() {
        let built = command.get_program().to_owned();
        std::fs::hard_link(&built, &program).unwrap_or_else(|_| {
            assert!(std::process::Command::new("cp").arg(&built).arg(&program).status().unwrap().success());
        });
        std::os::unix::fs::chown(sandbox.path(), Some(NOBODY), None).unwrap();
        command = std::process::Command::new(program);
        command.env_clear().current_dir(sandbox.path()).uid(NOBODY).gid(NOBODY);
    }
    let process = Process::start(command.args(["run", "--listen", "127.0.0.1:0"]));
    let reply = Reply::read(open(&process.url(), "PUT /v1/topologies/t", &[], COUNTS));
    reply.fails(500, "cannot save topologies/t.yaml: Permission denied");
    let checked = open(&process.url(), "PUT /v1/topologies/t?all=true", &["If-None-Match: *"], COUNTS);
    Reply::read(checked).fails(500, "the folder is read-only");
    assert!(process.ask("GET /v1/topologies/t/file").contains("\"read_only\":\"cannot save"));
    assert!(process.status().topologies.is_empty());
}

/// The certificate is its own authority, for 127.0.0.1, and its key guards nothing but this test.
#[test]
fn tls_is_served_and_verified_by_commands_and_by_other_instances() {
    let sandbox = Sandbox::new();
    let (certificate, key) = (format!("{TLS}/certificate.pem"), format!("{TLS}/key.pem"));
    let trusting = Served::with(&sandbox, "a", |builder| builder.tls(&certificate, &key).tls_authorities(&certificate));
    let wary = Served::with(&sandbox, "b", |builder| builder.tls(&certificate, &key));
    assert!(trusting.url.starts_with("https://"));
    trusting.command(&sandbox, "status").fails(1, "invalid peer certificate");
    std::fs::copy(&certificate, sandbox.path().join("ca.pem")).unwrap();
    let instances = |served: &Served| {
        served.command(&sandbox, "status --json --tls-ca ca.pem").json_lines()[0]["instances"].clone()
    };
    until("the other's status", || instances(&trusting)[1]["reachable"] == true);
    assert_eq!(instances(&wary)[0]["reachable"], false);
    sandbox
        .run("run --listen 127.0.0.1:0 --tls-cert ca.pem --tls-key ca.pem")
        .fails(1, "no PEM private key that is not encrypted");
}
