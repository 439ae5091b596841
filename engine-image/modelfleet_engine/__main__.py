from modelfleet_engine.cli import main

main()
