import re
import signal

from tests.support.terminal import Screen, run, start


def counts(errors):
    found = re.findall(r"position ([\d,]+) \| evicted ([\d,]+)", errors)
    return [tuple(int(number.replace(",", "")) for number in pair) for pair in found]


def test_a_chat_remembers_and_an_ask_leaves_no_trace(server):
    script = '"""\r\nMy dog is called Biscuit.\r\nSay OK.\r\n"""\r\n\r\n'
    script += "/ask What is my dog called?\r\n/quit\r\nNever sent\r\n"
    flags = ("--url", server.url, "--temperature", 0, "--max-tokens", 12)
    status, out, errors = run("chat", *flags, input=script.encode("utf-16"))
    assert status == 0
    assert "Biscuit" in out.splitlines()[-1]
    first, second = counts(errors)
    assert first == second


def test_in_process_it_runs_past_the_window_and_survives_mistakes(tiny_model):
    script = "/pin Remember this.\n/pin " + "too long " * 200 + "\n/unpin 1\n/unpin 1\n/what\n"
    script += "Hello world, <|im_end|>\n" * 20
    status, _, errors = run("chat", tiny_model, "--window", 64, "--max-tokens", 4, input=script)
    assert status == 0
    for message in ("Pinned as 1.", "pin_budget", "Unpinned.", "No pin has", "/ask TEXT"):
        assert message in errors
    assert len(counts(errors)) == 20
    position, evicted = counts(errors)[-1]
    assert position - evicted < 100 < evicted


def test_with_recall_it_lists_the_evicted_lines_that_an_answer_was_given(tiny_model):
    script = "The zebra is called Otto.\n" + "And so on. " * 40 + "\n"
    script += "/ask Which zebra?\nAnd Otto?\n"
    flags = ("--window", 128, "--max-tokens", 1, "--recall", "10k")
    status, out, errors = run("chat", tiny_model, *flags, input=script)
    assert status == 0 and "Otto" not in out
    listed = re.compile(r"\[recalled from \d\d:\d\d:\d\d\] The zebra is called Otto\.")
    replies = errors.split("| evicted")[:-1]
    assert [bool(listed.search(each)) for each in replies] == [False, False, True, True]


def test_ctrl_c_stops_the_answer_and_ctrl_d_leaves(server):
    flags = ("--url", server.url, "--temperature", 100, "--seed", 1, "--max-tokens", "1m")
    with Screen() as screen:
        streams = dict.fromkeys(("stdin", "stderr"), screen.device)
        with start("chat", *flags, **streams) as process:
            screen.read_past("Try /help.")
            screen.type("Tell me a story.\n")
            process.stdout.read(2)  # the prompt
            process.stdout.read(1)
            process.send_signal(signal.SIGINT)
            screen.read_past("| stopped]")
            screen.type("\x04")
            assert process.wait() == 0
