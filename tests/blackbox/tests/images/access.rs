use std::sync::atomic::Ordering::SeqCst;

use pvisor_blackbox::Registry;
use pvisor_blackbox::proxy::{Message, Proxy};

use crate::Machine;

#[test]
fn podmans_login_is_used_and_an_expired_token_is_renewed() {
    let machine = Machine::with("gzip");
    let tokens = machine.registry.proxy.require_tokens(4);
    machine.sh("pvisor image mount $I").fails(1, &["access to", "is denied", "podman login"]);
    machine.sh("podman login --tls-verify=false -u user -p secret ${I%%/*}").ok();
    machine.finish_publishing("indexed");
    machine.mount();
    let before = tokens.load(SeqCst);
    machine.sh("check $(seq 0 15)").ok();
    assert!(tokens.load(SeqCst) >= before + 3);
}

#[test]
fn dockers_credential_helper_answers_a_basic_challenge() {
    let machine = Machine::with("tar");
    machine.registry.proxy.set(|request, ask| match request.header("authorization") {
        Some("Basic dXNlcjpzZWNyZXQ=") => Some(ask(&request)),
        _ => Some(Message::answer(401, "").with("www-authenticate", "Basic realm=\"r\"")),
    });
    let script = r#"echo '{"credsStore": "test"}' >config.json
        printf '#!/bin/sh\ncat >%s/asked; echo \x27{"Username": "user", "Secret": "secret"}\x27' $PWD >docker-credential-test
        chmod +x docker-credential-test
        DOCKER_CONFIG=$PWD PATH=$PWD:$PATH pvisor image pull $I >/dev/null; cat asked"#;
    machine.sh(script).prints(&machine.registry.proxy.address);
    machine.configure("registry_timeout = '1s'");
    let hanging = "sed -i '2i exec sleep 20' docker-credential-test; DOCKER_CONFIG=$PWD PATH=$PWD:$PATH pvisor image pull $I";
    machine.sh(hanging).fails(1, &["credential helper does not answer"]);
}

#[test]
fn a_password_that_expires_with_a_403_is_looked_up_again() {
    let machine = Machine::with("estargz");
    let require = |login: &'static str| {
        machine
            .sh(&format!(
                r#"echo '{{"auths": {{"'${{I%%/*}}'": {{"auth": "{login}"}}}}}}' >auth.json"#
            ))
            .ok();
        machine.registry.proxy.set(move |request, ask| {
            Some(match request.header("authorization") {
                Some(given) if given.ends_with(login) => ask(&request),
                Some(_) => Message::answer(403, ""),
                None => Message::answer(401, "").with("www-authenticate", "Basic"),
            })
        });
    };
    require("dTox");
    machine.sh("REGISTRY_AUTH_FILE=auth.json pvisor image mount $I >mounted").ok();
    machine.sh("check 1").ok();
    require("dToy");
    machine.sh("check 9").ok();
}

#[test]
fn a_redirect_is_followed_without_the_password_and_remembered() {
    let machine = Machine::with("estargz");
    let storage = Proxy::to(&machine.registry.direct);
    storage.set(|request, ask| request.header("authorization").is_none().then(|| ask(&request)));
    let elsewhere = storage.address.clone();
    machine.registry.proxy.set(move |request, ask| {
        Some(match request.header("authorization") {
            None => Message::answer(401, "").with("www-authenticate", "Basic realm=\"r\""),
            Some(_) if !request.path().contains("/blobs/") => ask(&request),
            Some(_) => Message::answer(307, "")
                .with("location", &format!("http://{elsewhere}{}", request.path())),
        })
    });
    machine.sh("podman login --tls-verify=false -u user -p secret ${I%%/*}").ok();
    machine.mount();
    machine.sh("check 0").ok();
    machine.registry.proxy.traffic();
    machine.sh("check 5 10").ok();
    assert_eq!(machine.registry.proxy.traffic().0, [""; 0]);
}

/// The name is reached through the test's own proxy alone, which leads every tunnel to its registry.
#[test]
fn another_host_needs_tls_with_a_known_authority_and_is_reached_through_the_proxy() {
    let machine = Machine::with("tar");
    let pull = |proxy: &Proxy| {
        let variables = "unset no_proxy NO_PROXY all_proxy ALL_PROXY https_proxy; export HOME=$PWD";
        machine.sh(&format!(
            "{variables} HTTPS_PROXY=http://{}; pvisor image pull registry.test/team/app:1",
            proxy.address
        ))
    };
    pull(&machine.registry.proxy).fails(1, &["does not speak TLS", "insecure_registries"]);
    machine.configure("insecure_registries = ['registry.test']");
    pull(&machine.registry.proxy).ok();

    machine.configure("");
    let certificates = "key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        openssl req -x509 $key -subj /CN=authority -keyout ca.key -out ca.crt
        openssl req -x509 $key -subj /CN=registry -CA ca.crt -CAkey ca.key -keyout own.key -out own.crt \
            -addext subjectAltName=DNS:registry.test -addext basicConstraints=CA:FALSE";
    machine.sh(certificates).ok();
    let file = |name| machine.scene.dir().join(name);
    let secure = Registry::with(&format!(
        "tls: {{certificate: {:?}, key: {:?}}},",
        file("own.crt"),
        file("own.key")
    ));
    machine
        .sh(&format!("cp -r {:?}/docker {:?}", machine.registry.storage(), secure.storage()))
        .ok();
    pull(&secure.proxy).fails(1, &["certificate", "certs.d/registry.test/ca.crt"]);
    machine.sh("install -D ca.crt .config/containers/certs.d/registry.test/ca.crt").ok();
    pull(&secure.proxy).ok();
    // On loopback TLS is found too, and then a certificate for another name does not do.
    machine
        .sh(&format!("pvisor image pull {}/team/app:1", secure.direct))
        .fails(1, &["certs.d/127.0.0.1:"]);
    assert!(
        secure.proxy.traffic().0.iter().all(|line| line.starts_with("CONNECT registry.test:443"))
    );
}
