from raddle.cli import app

app(prog_name="raddle")
