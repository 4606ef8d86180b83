from quantize_model.main import main

main()
