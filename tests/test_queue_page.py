from benchmarks.queue_table import PAGE, format_table, render_page


def test_queue_page_matches_the_default_detectors_evaluation():
    assert PAGE.read_text("utf-8") == render_page(), "run `python -m benchmarks.queue_table`"


def test_queue_table_weights_each_class_by_the_prior():
    model = {
        "metrics": {"real_called_clone": 0.01, "clone_called_real": 0.02, "false_alarm_rate": 0.05},
        "intervals": {"real_called_clone": [0.005, 0.02]},
        "breakdowns": {
            "real_source": [
                {"real": 300, "uncertain": 0.0, "unscored": 0},
                {"real": 100, "uncertain": 0.4, "unscored": 0},
            ],
            "generator": [{"clone": 100, "uncertain": 0.2, "unscored": 3}],
        },
    }
    table = format_table({"data": {"real": 400, "clone": 100}, "bootstrap": {"confidence": 0.95}, "models": [model]})
    assert "| 10% (1,000) | 750 | 90 (45 to 180) | 89% | 20.0 | 1,100 (11.0%) | 450 |" in table
