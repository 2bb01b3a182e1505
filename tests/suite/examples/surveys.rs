//! Merges two shards into DynamoDB with `examples/surveys.toml`.

use rowferry_test_support::dynamodb::dynalite;

use crate::support::*;

#[test]
fn shards_merge_and_duplicate_guid_and_oversized_item_fail_individually() {
    let shards = ["eu", "us"].map(|name| {
        let db = mysql::mariadb().create_database();
        db.execute(include_str!("../../../examples/surveys.sql"));
        db.execute(&format!(
            "INSERT INTO responses SELECT seq, 7, CONCAT('{name}', seq), '192.0.2.1', NULL, '2020-05-05 10:00:00'
             FROM seq_1_to_20;
             INSERT INTO answers SELECT response.seq, CONCAT('q', question.seq), 'yes'
             FROM seq_1_to_19 response, seq_1_to_2 question"
        ));
        db
    });
    shards[1].execute("UPDATE responses SET response_guid = 'eu5' WHERE id = 5");
    shards[1].execute("UPDATE answers SET value = REPEAT('x', 250000) WHERE response_id = 9");
    let table = dynalite().create_named_table("Responses", &["survey:N", "response:S"], None);
    let job = with_fake_keys(Job::new(BINARY, include_str!("../../../examples/surveys.toml")))
        .env("EU_URL", shards[0].url())
        .env("US_URL", shards[1].url())
        .env("AWS_ENDPOINT_URL_DYNAMODB", format!("http://127.0.0.1:{}", dynalite().port()));

    job.run().assert_totals(done(38).failed(2));

    assert_eq!(query_causes(&job, "failed"), ["5 conflict", "9 too_large"]);
    let item = json!({
        "survey": {"N": "7"},
        "response": {"S": "us1"},
        "submitted": {"S": "2020-05-05T10:00:00"},
        "answers": {"M": {"q1": {"S": "yes"}, "q2": {"S": "yes"}}},
        "client": {"M": {"ip": {"S": "192.0.2.1"}}},
        "origin": {"M": {"shard": {"S": "us"}, "id": {"N": "1"}}},
    });
    assert!(table.count_items() == 38 && table.scan_items().contains(&item), "{:?}", table.scan_items()[0]);
}
