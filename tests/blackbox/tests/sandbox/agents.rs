//! Real coding agents repair a project in the VM, as a scripted model on the host's loopback tells them to.

use crate::Project;

fn repairs(agent: &str) {
    let project = Project::new(
        "vm",
        r#"cp -R "$TEST_BENCH_STAGE/root/work/project/." .; sed -i 's/^memory = .*/memory = "2GiB"/' $PVISOR_CONFIG"#,
    );
    let _model = project.spawn("exec python3 $HERE/model.py ../results >../port");
    project.eventually("wc -l <../port", "1");
    let run = project.spawn(&format!(
        r#"port=$(<../port); PATH=$TEST_AGENTS:$PATH:$(dirname "$(PATH=$USERS_PATH type -P cargo)") RUSTUP_HOME=$TEST_RUSTUP_HOME
        export RUSTUP_HOME ANTHROPIC_API_KEY=fake-key ANTHROPIC_BASE_URL=http://127.0.0.1:$port MODEL_KEY=fake-key
        agent() {{ exec pvisor sandbox --name $S --allow localhost:$port "$@" </dev/null &>../said; }}
        codex=(codex exec -m scripted -c model_provider=own
            -c "model_providers.own={{name='own', base_url='http://127.0.0.1:$port/v1', env_key='MODEL_KEY'}}")
        {agent}"#
    ));
    let status = { run }.0.wait().unwrap();
    assert!(status.success(), "{status}: {}", project.sh("cat ../said ../results").stdout);
    let results = project.sh("cat ../results ../said");
    for wanted in [
        "FAILED (failures=1)",
        "Ran 2 tests",
        "\nOK",
        "ok. 1 passed",
        "pass 1",
        "added 32 packages",
        "All tests pass.",
    ] {
        assert!(results.ok().contains(wanted), "{wanted:?} is not in {results:#?}");
    }
    let test = "python3 -B -m unittest billing.test_invoice 2>&1 | tail -1 || :";
    project.sh(test).prints("FAILED (failures=1)");
    project.sh("pvisor apply $S billing/invoice.py").prints("applied 1 change");
    project.sh(test).prints("OK");
}

#[test]
#[ignore = "long: runs in make test-full"]
fn claude_code_repairs_the_project() {
    repairs(
        "agent -e ANTHROPIC_API_KEY -e ANTHROPIC_BASE_URL -e IS_SANDBOX=1 claude --dangerously-skip-permissions -p 'Repair it.'",
    );
}

#[test]
#[ignore = "long: runs in make test-full"]
fn codex_repairs_the_project() {
    repairs(
        r#"agent -e MODEL_KEY "${codex[@]}" --dangerously-bypass-approvals-and-sandbox 'Repair it.'"#,
    );
}

#[test]
#[ignore = "long: runs in make test-full"]
fn codex_repairs_the_project_inside_its_own_sandbox() {
    repairs(r#"agent -e MODEL_KEY "${codex[@]}" --sandbox workspace-write 'Repair it.'"#);
}
