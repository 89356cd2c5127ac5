from leased.daemon.main import main

main(prog_name="leased")
