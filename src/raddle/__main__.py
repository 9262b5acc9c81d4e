from raddle.cli.commands import app

app(prog_name="raddle")
