//! Identification of services that have several URLs, and of tenants that share one URL.

use std::sync::Arc;

use parking_lot::Mutex;
use rowferry_test_support::dynamodb::dynalite;
use rowferry_test_support::http::Server;
use rowferry_test_support::proxy::Proxy;

use super::*;

#[test]
fn source_under_another_url_is_neither_written_nor_truncated() {
    for server in [mysql::mariadb(), mysql::mysql84()] {
        let fixture =
            MysqlFixture::on_server(server, "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (2)", "");
        let proxy = Proxy::start(server.port());
        for url in [fixture.source.url().replace("127.0.0.1", "localhost"), fixture.source.url_through(proxy.port())] {
            fixture.job.set(&format!("target.url = '{url}'"));
            for command in [&["plan"][..], &["run"], &["reset", "--target", "--yes"]] {
                let output = fixture.job.run_command(command);
                output.assert_exit_code(2);
                assert!((output.stdout + &output.stderr).contains("onto itself"));
            }
            assert_eq!(fixture.source.count_rows("t"), 2);
        }
    }
}

#[test]
fn reset_does_not_truncate_table_read_by_another_entry() {
    let fixture =
        MysqlFixture::new("CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE u LIKE t; INSERT INTO u VALUES (1)")
            .with("table.to = 'u'")
            .append_toml("[[table]]\nname = 'u'\nto = 'v'");
    fixture.job.set(&format!("target.url = '{}'", fixture.source.url().replace("127.0.0.1", "localhost")));
    fixture.job.run_command(&["reset", "--target", "--yes"]).assert_exit_code(2).assert_stderr_contains("reads `u`");
    assert_eq!(fixture.source.count_rows("u"), 1);
}

#[test]
fn reset_does_not_truncate_primary_of_source_replica() {
    let start_server =
        |arguments| mysql::Server::start(mysql::Flavor::MariaDb, &mysql::Options { arguments, ..Default::default() });
    let primary = start_server(&["--log-bin", "--server-id=7"]);
    let replica = start_server(&["--server-id=8"]);
    let source = replica.create_database();
    let target = primary.create_database();
    let position = target.query_value("SELECT @@gtid_binlog_pos");
    source.execute(&format!(
        "SET GLOBAL gtid_slave_pos = '{position}';
         CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {}, MASTER_USER = '{}', MASTER_PASSWORD = '{}',
         MASTER_USE_GTID = slave_pos; START SLAVE",
        primary.port(),
        mysql::USER,
        mysql::PASSWORD
    ));
    target.execute(&build_table_sql(3));
    rowferry_test_support::wait::wait_until("the replica has the rows", || {
        source.has_table("t") && source.count_rows("t") == 3
    });
    let fixture = MysqlFixture::from_databases(source, target);
    fixture.job.run_command(&["reset", "--target", "--yes"]).assert_exit_code(2).assert_stderr_contains("replica");
    assert_eq!(fixture.target.count_rows("t"), 3);
}

#[test]
fn same_database_under_two_source_names_is_rejected() {
    let fixture = HttpFixture::new(3);
    fixture.job.unset("source.url");
    fixture.job.unset("table.association");
    fixture.job.set(&format!(
        "source.urls = {{ a = '{}', b = '{}' }}",
        fixture.db.url(),
        fixture.db.url().replace("127.0.0.1", "localhost")
    ));
    fixture.job.run().assert_exit_code(2).assert_stderr_contains("the same database");
    assert_eq!(fixture.api.user_count(), 0);
}

#[test]
fn credentials_of_another_tenant_stop_run_before_sending() {
    let stored = Arc::new(Mutex::new(Vec::<(String, String)>::new()));
    let records = Arc::clone(&stored);
    let api = Server::start(move |request| {
        let tenant = request.header("authorization").unwrap().to_owned();
        if request.method == "POST" {
            records.lock().push((tenant, request.json()["guid"].as_str().unwrap().to_owned()));
            return Response::json(201, &json!({}));
        }
        Response::json(
            200,
            &json!({"total": u8::from(records.lock().contains(&(tenant, request.query("guid").unwrap())))}),
        )
    });
    let fixture = create_status_only_job(300)
        .with("target.headers.Authorization = '${API_TOKEN}'")
        .with_env("API_TOKEN", "staging");
    fixture.job.edit(&fixture.api.url(), &api.url());
    fixture.job.run_command(&["run", "--limit", "100"]).assert_exit_code(0);

    let fixture = fixture.with_env("API_TOKEN", "production");
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("another tenant");
    assert!(stored.lock().iter().all(|(tenant, _)| tenant == "staging"));
    fixture.with_env("API_TOKEN", "staging").job.run().assert_totals(done(300));
}

#[test]
fn recreated_dynamodb_table_stops_run_before_sending() {
    let fixture = DynamoDbFixture::with_rows(30);
    fixture.job.run_command(&["run", "--limit", "10"]).assert_exit_code(0);
    dynalite().call("DeleteTable", &json!({"TableName": fixture.table.name}));
    let is_listed = || {
        dynalite()
            .call("ListTables", &json!({"ExclusiveStartTableName": fixture.table.name[..fixture.table.name.len() - 1]}))
            ["TableNames"]
            .as_array()
            .unwrap()
            .contains(&json!(fixture.table.name))
    };
    rowferry_test_support::wait::wait_until("the table is deleted", || !is_listed());
    let table = dynalite().create_named_table(&fixture.table.name, &["id:N"], None);
    fixture.job.run().assert_exit_code(2).assert_stderr_contains("the id of the target table");
    assert_eq!(table.count_items(), 0);
}

#[test]
fn second_host_with_equivalent_target_url_is_locked_out() {
    let fixture = HttpFixture::new(50);
    fixture.job.unset("table.association");
    let (run, latch) = fixture.start_and_block(5);
    let second_host = Job::new(BINARY, &fixture.job.read("job.toml"));
    second_host.edit(&fixture.api.url(), &fixture.api.url().replace("127.0.0.1", "localhost"));
    second_host
        .spawn(&["run"])
        .wait_with_timeout(Duration::from_secs(20))
        .assert_exit_code(1)
        .assert_stderr_contains("has the lock");
    latch.open();
    run.wait().assert_totals(done(50));
    fixture.assert_no_duplicates();
}

#[test]
fn token_in_url_is_absent_from_comment_ledger_and_output() {
    const TOKEN: &str = "tok-5f1c9a77e0";
    const NEXT_TOKEN: &str = "tok-0b3d44c2a9";
    let api = Server::start(|_| Response::json(201, &json!({})));
    for path in ["/hooks/${API_TOKEN}/users", "/users?t=${API_TOKEN}"] {
        let fixture =
            HttpFixture::new(6).with(&format!("target.url = '{}{path}'", api.url())).with_env("API_TOKEN", TOKEN);
        fixture.job.unset("target.reply");
        let mut outputs =
            vec![fixture.job.run_command(&["plan", "--json"]), fixture.job.run_command(&["run", "--limit", "2"])];
        assert!(!show_create_table(&fixture.db, "user_guid").contains(TOKEN));

        // The comment format of release 0.1.0.
        let comment = format!("rowferry associations for {}{}", api.url(), path.replace("${API_TOKEN}", TOKEN));
        let set_old_comment = || fixture.db.execute(&format!("ALTER TABLE user_guid COMMENT '{comment}'"));
        set_old_comment();
        fixture.job.run_command(&["run", "--limit", "2"]).assert_exit_code(0);
        assert!(!show_create_table(&fixture.db, "user_guid").contains(TOKEN));

        set_old_comment();
        let job = fixture.job.env("API_TOKEN", NEXT_TOKEN);
        outputs.extend([job.run_command(&["plan"]), job.run()]);
        outputs[3].assert_exit_code(2).assert_stderr_contains("--moved");
        job.run_command(&["run", "--json", "--moved"]).assert_totals(done(6));
        for output in outputs {
            assert!([TOKEN, NEXT_TOKEN].iter().all(|token| !output.to_string().contains(token)), "{output}");
        }
    }
}
